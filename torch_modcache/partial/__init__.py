"""Models that are not one graph, whose Python runs around compiled parts."""
