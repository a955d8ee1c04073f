"""TorchX scheduler plugins."""
