"""Traces a call into a graph, and its gradients into another."""
