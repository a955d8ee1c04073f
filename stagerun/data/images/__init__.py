"""Images in rows: finding them, reading them, and making room for them among the tokens."""
