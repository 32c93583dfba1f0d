"""Keys, the encrypted container, and tensors in and out of it. Nothing here knows of compiling."""
