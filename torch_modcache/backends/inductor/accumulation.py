"""Gives generated code the float64 arithmetic that some of torch's float32 kernels have on the CPU."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
# In float32, a variance loses its digits at a large mean, and its squares overflow or vanish.
_IN_FLOAT64 = (aten.std, aten.std_mean, aten.var, aten.var_mean)


def with_eagers_accumulation(call: Callable[..., Any], operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    is_listed = getattr(operator, "overloadpacket", None) in _IN_FLOAT64
    if not (is_listed and args[0].dtype is torch.float32 and args[0].is_cpu):
        return call(operator, args, kwargs)
    results = call(operator, [args[0].double(), *args[1:]], kwargs)
    return results.float() if isinstance(results, torch.Tensor) else tuple(result.float() for result in results)
