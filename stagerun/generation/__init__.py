"""The generation engine: add a request, step, and take what has finished. Start at `engine.py`."""
