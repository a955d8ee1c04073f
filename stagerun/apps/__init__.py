"""The programs that run on each node."""
