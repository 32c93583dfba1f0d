"""The one rule for when something that was made of a weight is out of date: a copy, a packed form or an engine."""

import ctypes
from collections import Counter
from collections.abc import Iterable
from functools import cache
from operator import is_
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
    return marks, b"".join(_ends_of(tensor))


class Watch:
    """The same rule for many weights at once. Each test is one pass in C, which is several times as fast."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self._weights, self._steps = weights, _optimizer_steps()  # held, so that no other tensor gets their addresses
        self._versioned = [weight for weight in weights if not weight.is_inference()]
        self._marks = self._marks_now()
        self._ends = [end for weight in weights if weight.is_cpu and weight.data_ptr() for end in _ends_of(weight)]
        self._sample = b"".join(self._ends)

    def holds_for(self, weights: list[torch.Tensor]) -> bool:
        # The addresses are compared first, since the ends may lie in memory that has been freed.
        is_same = all(map(is_, weights, self._weights)) and self._marks_now() == self._marks
        return is_same and b"".join(self._ends) == self._sample

    def has_same_versions(self, weights: list[torch.Tensor]) -> bool:
        """A part of the rule, which sees `load_state_dict` and a replaced weight."""
        return (
            all(map(is_, weights, self._weights))
            and list(map(internals.read_version, self._versioned)) == self._marks[1]
        )

    def _marks_now(self) -> Stamp:
        addresses = list(map(torch.Tensor.data_ptr, self._weights))
        return addresses, list(map(internals.read_version, self._versioned)), list(map(self._steps.get, addresses))


def _ends_of(tensor: torch.Tensor) -> list[Any]:
    size = tensor.nbytes if tensor.is_contiguous() else min(tensor.nbytes, tensor.element_size())
    end = ctypes.c_char * (length := min(size, _SAMPLE_BYTES))
    return [end.from_address(tensor.data_ptr() + offset) for offset in (0, size - length)]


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
