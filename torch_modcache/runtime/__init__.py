"""The wrapped module, and everything that happens when it is called."""
