"""What a sentence-transformers folder says about its vectors."""
