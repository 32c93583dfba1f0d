"""Whether two ways to compute one answer differ by no more than rounding."""

from collections.abc import Sequence

import torch

# Of the norm. With few bits, the kernels for one row and for many round differently.
MOST_ERROR, MOST_ERROR_WHEN_ROUNDED = 1e-3, 0.1


def agree(ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor], is_rounded: bool = False) -> bool:
    most_error = MOST_ERROR_WHEN_ROUNDED if is_rounded else MOST_ERROR
    return all(_is_close(one, other, most_error) for one, other in zip(ones, others, strict=True))


def _is_close(one: torch.Tensor, other: torch.Tensor, most_error: float) -> bool:
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    one, other = (tensor.double().nan_to_num(0, 0, 0) for tensor in (one, other))
    return bool((one - other).norm() <= most_error * other.norm())
