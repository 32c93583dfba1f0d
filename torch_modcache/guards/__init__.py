"""All that a warm start needs to tell whether a plan holds for a call. Nothing here traces."""
