"""Fine-tune or batch-run an unmodified Hugging Face model as a pipeline.

The public names are those in `stagerun.components`. Every other module is private.
"""
