"""Tasks that learn from better and worse completions."""
