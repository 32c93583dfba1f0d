"""Gives generated code the float64 arithmetic that some of torch's kernels have on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_modcache.passes.operators import named_arguments

aten = torch.ops.aten
# In float32, a variance loses its digits at a large mean, and its squares overflow or vanish.
_DEVIATIONS, _VARIANCES = (
    (aten.std.correction, aten.std_mean.correction),
    (aten.var.correction, aten.var_mean.correction),
)
_WITH_THE_MEAN = (aten.std_mean.correction, aten.var_mean.correction)


def with_eagers_accumulation(call: Callable[..., Any], operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    is_listed = operator in _DEVIATIONS or operator in _VARIANCES
    if not (is_listed and args[0].dtype in (torch.float32, torch.bfloat16) and args[0].is_cpu and args[0].ndim):
        return call(operator, args, kwargs)
    # In two passes, because Inductor cannot make its one pass in float64 where a loop also has 16-bit numbers.
    given, x = named_arguments(operator, args, kwargs), args[0].double()
    dims, keepdim, correction = (
        given.get("dim") or list(range(x.ndim)),
        bool(given.get("keepdim")),
        given.get("correction"),
    )
    count = x.new_full((), math.prod(x.shape[dim] for dim in dims))
    mean = x.mean(dims, keepdim=True)
    variance = (x - mean).square().sum(dims, keepdim) / (count - (1 if correction is None else correction)).clamp(min=0)
    spread = (variance.sqrt() if operator in _DEVIATIONS else variance).to(args[0].dtype)
    if operator not in _WITH_THE_MEAN:
        return spread
    # Torch's running mean turns an infinity into NaN.
    return spread, (mean.reshape(variance.shape) + (x - mean).sum(dims, keepdim) * 0).to(args[0].dtype)
