"""Scores completions with reward functions and reward models, for training, evaluation and inference."""
