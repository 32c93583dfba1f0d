"""Graph to plan: the plain data that is cached, and the splitting that makes it."""
