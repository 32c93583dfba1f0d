"""Model to graph: watching a call, tracing it, and guarding what the trace assumed."""
