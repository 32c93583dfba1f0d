"""The sealed process that serves a packed model, and its client."""
