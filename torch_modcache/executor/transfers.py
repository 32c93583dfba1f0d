"""Moves tensors between devices, and keeps the copies of weights."""

from typing import ClassVar
from weakref import WeakValueDictionary

import torch

from torch_modcache.devices import find_device
from torch_modcache.executor.staleness import Watch
from torch_modcache.spans import span_of


def transfer(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy with the same strides, which compiled code relies on."""
    for end in (tensor.device, device):
        if end.type != "cpu":
            find_device(end).drain()
    tensor = tensor.detach()
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.to(device)
    return span_of(tensor).to(device).as_strided(tensor.shape, tensor.stride())


class WeightCopy:
    """A weight on another device. It lives for as long as a route that uses it, and all such routes share it."""

    _shared: ClassVar["WeakValueDictionary[tuple[int, torch.device], WeightCopy]"] = WeakValueDictionary()

    def __init__(self, source: torch.Tensor, device: torch.device) -> None:
        self._watch: Watch | None = Watch([source])
        self._layout = (source.shape, source.stride(), source.dtype)
        self.tensor = transfer(source, device)

    def is_current(self, source: torch.Tensor) -> bool:
        return self._layout == (source.shape, source.stride(), source.dtype) and bool(
            self._watch and self._watch.holds_for([source])
        )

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
                copy._watch = None


class WeightCopies:
    """The copies that one route keeps, by their position among its reads."""

    def __init__(self) -> None:
        self._copies: dict[int, WeightCopy] = {}

    def current(self, position: int, source: torch.Tensor, device: torch.device) -> torch.Tensor:
        copy = self._copies.get(position)
        if copy is None or not copy.is_current(source):
            del copy
            self._copies.pop(position, None)  # first, so that the device never holds both
            copy = self._copies[position] = WeightCopy.of(source, device)
        return copy.tensor
