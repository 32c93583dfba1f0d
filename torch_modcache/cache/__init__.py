"""Keys, the compiled callables of this process, and the disk store."""
