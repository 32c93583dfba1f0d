"""Packed models: plans, graphs, code and weights in one encrypted file that runs without the source."""
