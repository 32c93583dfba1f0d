"""A miss, as a line of stages: observed, traced, verified, bound."""
