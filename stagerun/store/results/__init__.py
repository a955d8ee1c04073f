"""Inference results: results.jsonl, and its copy in Parquet."""
