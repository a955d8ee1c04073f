"""The user's own code: finding what a key names, and carrying Python objects to the workers."""
