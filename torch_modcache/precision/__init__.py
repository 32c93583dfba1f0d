"""Chooses each layer's precision, and keeps measuring what it costs."""
