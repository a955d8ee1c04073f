"""Where files are kept: the storage interface, with local folders and buckets behind it, and digests."""
