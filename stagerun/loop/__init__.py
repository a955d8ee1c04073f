"""The training and inference loops, and their collaborators."""
