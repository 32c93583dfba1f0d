"""From graph to graph: splitting, placing and rewriting, and what those need to know about operators."""
