"""A model's files. `source.py` opens them, `loading/` reads the weights, and `export/` writes them."""
