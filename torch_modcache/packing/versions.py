"""The versions of a packed model's manifest. docs/format.md says how they differ."""

WITH_SAMPLING_ONLY = 2
WITH_PROGRAMS = 4  # the one that is written
READABLE = (1, WITH_SAMPLING_ONLY, 3, WITH_PROGRAMS)
