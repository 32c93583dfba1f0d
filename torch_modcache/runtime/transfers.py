"""Moves tensors between devices, and keeps the copies of weights."""

import ctypes
import weakref
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch

from torch_modcache import internals
from torch_modcache.devices import find_device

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


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of the memory from a tensor's first element to its last."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((length if tensor.numel() else 0,), (1,))


def stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Changes with every change of a weight that can be seen cheaply.

    `p.data.mul_(2)` and batch norm leave the version alone, so on the CPU a few values at each end are compared too.
    """
    address = tensor.data_ptr()
    marks = (id(tensor), address, None if tensor.is_inference() else internals.version(tensor))
    if not (tensor.is_cpu and address):
        return marks
    size = tensor.nbytes if tensor.is_contiguous() else min(tensor.nbytes, tensor.element_size())
    length = min(size, _SAMPLE_BYTES)
    return marks, ctypes.string_at(address, length), ctypes.string_at(address + size - length, length)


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
