"""All that knows of tokens."""
