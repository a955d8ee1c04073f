"""checkpoints/step-N/: its format, and writing and reading it."""
