"""Writing an export: its weights, config, tokenizer and model card."""
