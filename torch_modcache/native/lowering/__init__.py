"""From a graph to a program."""
