"""Generation: a scheduler chooses the tokens of each decode batch, and a runner computes it."""
