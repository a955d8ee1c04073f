"""Loading a stage's weights, one layer at a time."""
