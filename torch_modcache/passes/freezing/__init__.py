"""Freezing: rewrites a graph whose weights do not change, and splits off the work on those weights."""
