"""What `wrap` returns, and `warmup` and `explain`."""
