"""Run folders, data and models in an object store, which has no rename and no append."""
