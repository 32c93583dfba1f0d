"""Finds the code for a subgraph: in a packed model, in a cache, or from a compiler."""
