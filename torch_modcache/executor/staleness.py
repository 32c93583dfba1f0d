"""The one rule for when something that was made of a weight is out of date: a copy, a packed form or an engine."""

import ctypes
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_modcache import internals
from torch_modcache.guards.call import ORDINARY_TENSORS

_SAMPLE_BYTES = 64

Stamp = tuple[Any, ...]  # only ever compared


def stamps(weights: Iterable[torch.Tensor]) -> list[Stamp]:
    return list(map(stamp, weights))


def stamp(tensor: torch.Tensor) -> Stamp:
    """Changes with every change of a weight that can be seen cheaply.

    Fused optimizers, `p.data.mul_(2)` and batch norm leave the version alone. So optimizers' steps are counted, and on
    the CPU a few values at each end are compared too.
    """
    address = tensor.data_ptr()
    version = None if tensor.is_inference() else internals.version(tensor)
    marks = (id(tensor), address, version, _optimizer_steps().get(address))
    if not (tensor.is_cpu and address):
        return marks
    size = tensor.nbytes if tensor.is_contiguous() else min(tensor.nbytes, tensor.element_size())
    length = min(size, _SAMPLE_BYTES)
    return marks, ctypes.string_at(address, length), ctypes.string_at(address + size - length, length)


@cache
def _optimizer_steps() -> Counter[int]:
    """By the address of the weight. Counting starts with the first copy of a weight, so others pay nothing for it."""
    steps: Counter[int] = Counter()

    def count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        steps.update(
            weight.data_ptr() for weight in weights if type(weight) in ORDINARY_TENSORS and not weight.is_sparse
        )

    register_optimizer_step_post_hook(count)
    return steps
