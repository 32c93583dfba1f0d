"""Compares code with torch's own kernels: the tolerance rule, and the generated inputs to try."""
