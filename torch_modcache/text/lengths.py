"""The lengths of rows of tokens: which can share a batch with little padding, and how far two begin alike."""

from collections.abc import Sequence

TOKENS_IN_A_BATCH = 2048  # a larger one is no faster on a CPU, and makes other callers wait longer
_MOST_PADDING = 40  # about what one more call costs, in tokens


def groups_by_length(lengths: Sequence[int], most_rows: int) -> list[list[int]]:
    """Positions among the lengths. Each group has its longest row first."""
    groups: list[list[int]] = []
    longest = padding = 0
    for position in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += longest - lengths[position]
        rows = len(groups[-1]) + 1 if groups else 0
        if 0 < rows <= most_rows and padding <= _MOST_PADDING and rows * longest <= TOKENS_IN_A_BATCH:
            groups[-1].append(position)
        else:
            groups.append([position])
            longest, padding = lengths[position], 0
    return groups


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))
