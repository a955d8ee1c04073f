"""What trains: LoRA and DoRA, new tokens' rows, and the parts of a model that are frozen or not."""
