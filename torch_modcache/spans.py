"""Works on the memory behind a tensor, so that its strides stay exactly as they are."""

from collections.abc import Sequence

import torch


def span_length(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of the memory from a tensor's first element to its last."""
    return tensor.detach().as_strided((span_length(tensor.shape, tensor.stride()),), (1,))


def exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `clone`, this keeps gaps and overlaps."""
    return span_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


def repeated_to(block: torch.Tensor, length: int) -> torch.Tensor:
    """A new flat tensor, filled with copies of a flat block."""
    return block[:length].clone() if length <= len(block) else block.repeat(-(-length // len(block)))[:length]
