"""Rewrites the operators whose OpenVINO versions treat NaN, or a fully masked row, otherwise than torch's do."""

from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.operators.families import ATTENTIONS, aten_name
from torch_modcache.passes.operators import named_arguments

aten = torch.ops.aten
# OpenVINO computes these with a minimum or a maximum that drops NaN, or clamps their input first.
_ELEMENTWISE = frozenset(
    {
        "clamp",
        "clamp_max",
        "clamp_min",
        "elu",
        "exp",
        "hardsigmoid",
        "hardtanh",
        "maximum",
        "minimum",
        "relu",
        "sigmoid",
        "softplus",
        "tanh",
    }
)
_CHOOSING = frozenset({"amax", "max_pool2d", "max_pool2d_with_indices", "max_pool3d", "max_pool3d_with_indices"})


def call_as_torch_does(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not isinstance(operator, internals.OpOverload):
        return operator(*args, **kwargs)
    name = aten_name(operator)
    if name in ATTENTIONS and (mask := named_arguments(operator, args, kwargs).get("attn_mask")) is not None:
        return _attend(operator, args, kwargs, mask)
    if operator is internals.batch_norm_in_eval:
        x, gain, shift, mean, variance, _, epsilon = args
        return _normalized(x, gain, shift, mean, variance, epsilon), None, None
    result = operator(*args, **kwargs)
    if name in _ELEMENTWISE:
        for operand in args:
            if isinstance(operand, torch.Tensor) and operand.is_floating_point():
                result = aten.where.self(aten.isnan(operand), operand, result)
    elif name in _CHOOSING and args[0].is_floating_point():
        marks = operator(aten.isnan(args[0]).to(args[0].dtype), *args[1:], **kwargs)
        result = _with_first(result, _first(result).masked_fill(_first(marks) > 0, torch.nan))
    elif name == "_safe_softmax":
        result = result.masked_fill(_is_empty_row(args[0], args[1]), 0)
    return result


def _normalized(x: torch.Tensor, gain: Any, shift: Any, mean: Any, variance: Any, epsilon: float) -> torch.Tensor:
    """As a product and a sum, which OpenVINO folds into the convolution before them."""
    factors = (variance + epsilon).rsqrt() * (1 if gain is None else gain)
    offsets, shape = -mean * factors + (0 if shift is None else shift), (-1, *[1] * (x.ndim - 2))
    result: torch.Tensor = x * factors.view(shape) + offsets.view(shape)
    return result


def _attend(operator: Any, args: list[Any], kwargs: dict[str, Any], mask: torch.Tensor) -> Any:
    """A fully masked row gives zeros, unless a NaN among the other operands reaches it."""
    is_empty = _is_empty_row(mask, -1)
    opened = aten.logical_or(mask, is_empty) if mask.dtype is torch.bool else mask.masked_fill(is_empty, 0)
    args = [opened if value is mask else value for value in args]
    result = operator(*args, **{name: opened if value is mask else value for name, value in kwargs.items()})
    is_zero = aten.logical_and(is_empty, aten.logical_not(aten.isnan(_first(result))))
    return _with_first(result, _first(result).masked_fill(is_zero, 0))


def _is_empty_row(scores: torch.Tensor, dim: int) -> torch.Tensor:
    is_open = scores if scores.dtype is torch.bool else aten.logical_not(scores < torch.finfo(scores.dtype).min)
    return is_open.float().sum(dim, keepdim=True) < 1


def _first(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result[0]


def _with_first(result: Any, first: torch.Tensor) -> Any:
    return first if isinstance(result, torch.Tensor) else (first, *result[1:])
