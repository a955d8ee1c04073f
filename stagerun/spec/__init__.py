"""The job: its keys, and how they are read from YAML and the command line."""
