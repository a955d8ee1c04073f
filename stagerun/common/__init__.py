"""Small modules that every layer may import."""
