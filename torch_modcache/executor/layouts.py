"""Compiled code trusts the layout of its inputs, so what passes between subgraphs must be exactly as planned."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import TensorSpec


class Layout(NamedTuple):
    value: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device  # where the plain model has it

    @classmethod
    def of(cls, value: int, spec: TensorSpec, sizes: Mapping[str, int]) -> "Layout":
        shape, strides = numbers(spec.shape, sizes), numbers(spec.strides, sizes)
        return cls(value, getattr(torch, spec.dtype), shape, strides, torch.device(spec.device))

    def zeros(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device).zero_()


def numbers(expressions: list[Any], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([one if type(one) is int else evaluate(one, sizes) for one in expressions])


def conform(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    _, dtype, shape, strides, _ = layout
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise ValueError(f"it returned {tensor.dtype}{list(tensor.shape)} in place of {dtype}{list(shape)}")
    if tensor.stride() == strides:
        return tensor
    if all(size == 1 or old == new for size, old, new in zip(shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(shape, strides)
    return relaid(tensor, strides)


def relaid(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
