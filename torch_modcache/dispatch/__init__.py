"""A hit: from a call to its plan, and from the plan's values to the result."""
