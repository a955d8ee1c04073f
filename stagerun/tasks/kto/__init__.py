"""KTO: learning from completions that are each marked as desirable or not. docs/development.md tours it."""
