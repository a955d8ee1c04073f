"""The vision tower of an image-text model, and what its features change in a forward pass."""
