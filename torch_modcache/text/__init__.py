"""Text in and text out for a packed model, without transformers."""
