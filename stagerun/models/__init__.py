"""Building, cutting and loading a transformers model."""
