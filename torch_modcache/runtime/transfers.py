"""Moves tensors between devices, and keeps the copies of weights."""

import ctypes
import weakref
from collections import Counter
from functools import cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_modcache import internals
from torch_modcache.capture.call import ORDINARY_TENSORS
from torch_modcache.devices import find_device
from torch_modcache.plan.spans import span_of

_SAMPLE_BYTES = 64


def transfer(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy with the same strides, which compiled code relies on."""
    for end in (tensor.device, device):
        if end.type != "cpu":
            find_device(end).drain()
    tensor = tensor.detach()
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.to(device)
    return span_of(tensor).to(device).as_strided(tensor.shape, tensor.stride())


def stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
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


class WeightCopy:
    """A weight on another device. It lives for as long as a route that uses it, and all such routes share it."""

    _shared: ClassVar["WeakValueDictionary[tuple[int, torch.device], WeightCopy]"] = WeakValueDictionary()

    def __init__(self, source: torch.Tensor, device: torch.device) -> None:
        self._source, self._stamp = weakref.ref(source), stamp(source)
        self.tensor = transfer(source, device)

    def is_current(self, source: torch.Tensor) -> bool:
        return self._source() is source and self._stamp == stamp(source)

    @classmethod
    def of(cls, source: torch.Tensor, device: torch.device) -> "WeightCopy":
        copy = cls._shared.get((id(source), device))
        if copy is None or not copy.is_current(source):
            copy = cls._shared[id(source), device] = cls(source, device)
        return copy

    @classmethod
    def forget_all_on(cls, device: torch.device) -> None:
        """After a fault, what the device held cannot be trusted, even if an idle wrapper still refers to it."""
        for (_, place), copy in list(cls._shared.items()):
            if place == device:
                copy._stamp = ()
