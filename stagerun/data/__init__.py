"""Reading, tokenizing and packing rows. Nothing here imports torch."""
