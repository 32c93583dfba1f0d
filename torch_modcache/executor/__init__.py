"""Runs a plan: which device each subgraph takes, its weights there, autograd and failover."""
