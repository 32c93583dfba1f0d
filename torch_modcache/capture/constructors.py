"""Versions of `torch.tensor` and its like for data that holds symbolic sizes, which torch's own would fix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.plan.expressions import SYMBOLIC, example

_MOST_NUMBERS = 64  # each becomes an operator


def _construct(constructor: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    is_method = constructor is torch.Tensor.new_tensor
    numbers = _leaves(args[is_method] if args[is_method:] else kwargs.get("data"))
    is_plain = len(numbers) <= _MOST_NUMBERS and all(isinstance(one, (int, float, *SYMBOLIC)) for one in numbers)
    if not (is_plain and any(isinstance(number, SYMBOLIC) for number in numbers)):
        return NotImplemented
    # The real constructor knows the shape and the dtype.
    args, kwargs = fx.node.map_aggregate((args, kwargs), example)
    owner = {"dtype": args[0].dtype, "device": args[0].device} if is_method else {}
    with internals.no_modes():
        like = constructor(*(torch.empty(0, **owner), *args[1:]) if is_method else args, **kwargs)
    if not all(_fits(number, like.dtype) for number in numbers):
        return NotImplemented
    items = [torch.full((), number, dtype=like.dtype, device=like.device) for number in numbers]
    return (torch.stack(items).view(like.shape).clone() if like.ndim else items[0]).requires_grad_(like.requires_grad)


def _leaves(data: Any) -> list[Any]:
    return [leaf for item in data for leaf in _leaves(item)] if isinstance(data, list | tuple) else [data]


def _fits(number: Any, dtype: torch.dtype) -> bool:
    """Eager raises on an overflow, so the limits become conditions of the plan."""
    if dtype.is_floating_point or dtype.is_complex or dtype in (torch.bool, torch.int64):
        return True
    return bool(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max)


CONSTRUCTOR_VERSIONS: dict[Any, Callable[..., Any]] = {
    constructor: partial(_construct, constructor)
    for constructor in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
}
