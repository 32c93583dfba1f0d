"""Holds the one name that users' pickles refer to."""
