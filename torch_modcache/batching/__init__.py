"""Runs the calls and generations of many callers together, so that no answer depends on the others."""
