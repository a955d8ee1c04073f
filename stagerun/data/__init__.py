"""Reading, tokenizing and packing."""
