"""The module that `wrap` returns, and how each of its calls finds a plan."""
