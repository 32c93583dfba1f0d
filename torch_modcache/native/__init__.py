"""The native runtime: graphs are lowered to programs, and one prebuilt library runs them."""
