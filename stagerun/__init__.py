"""Fine-tune or batch-run an unmodified Hugging Face model as a pipeline.

The public names are those that the docs mention. All else is private.
"""
