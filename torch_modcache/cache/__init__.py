"""Where plans and code are kept: in memory, on disk, in a shared store, or encrypted."""
