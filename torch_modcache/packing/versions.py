"""The versions of a packed model's manifest."""

# A model that does not generate keeps the first version, so that earlier loaders open it.
WITHOUT_GENERATION = 1
WITH_SAMPLING_ONLY = 2  # no longer written
WITH_GENERATION = 3
READABLE = (WITHOUT_GENERATION, WITH_SAMPLING_ONLY, WITH_GENERATION)
