"""The longer sections of the keys. `spec/job.py` has the others, and joins them all."""
