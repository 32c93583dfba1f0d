"""Copies of tensors and of their gradients, from which they can be put back."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.executor.exports import note_own_view
from torch_modcache.guards.call import ORDINARY_TENSORS
from torch_modcache.guards.structure import has_plain_data
from torch_modcache.tensor_bytes import bytes_of


class _Saved(NamedTuple):
    tensor: torch.Tensor
    memory: torch.Tensor  # an assignment to `.data` gives the tensor other memory
    values: torch.Tensor | None  # on the CPU, since an accelerator may have no room. None: there was no room at all.
    version: int | None
    requires_grad: bool
    grad: torch.Tensor | None


class SavedTensors:
    def __init__(self, tensors: Iterable[torch.Tensor], most_bytes: float) -> None:
        """The smallest are copied first."""
        self._saved = []
        for tensor in sorted(filter(_can_be_copied, tensors), key=torch.Tensor.numel):
            most_bytes -= tensor.numel() * tensor.element_size()
            values = tensor.detach().to("cpu", copy=True) if most_bytes >= 0 else None
            note_own_view(memory := tensor.detach())  # or frozen weights would seem to be open to another library
            self._saved.append(_Saved(tensor, memory, values, _version(tensor), tensor.requires_grad, _grad(tensor)))

    def look_changed(self) -> bool:
        """Quick, but blind to a write through `.data`."""
        return any(_version(one.tensor) != one.version or _grad(one.tensor) is not one.grad for one in self._saved)

    def have_lost_values(self) -> bool:
        return any(one.values is None and _version(one.tensor) != one.version for one in self._saved)

    def restore(self) -> bool:
        """Returns whether there was anything to undo."""
        undone = [_restore(one) for one in self._saved]
        return any(undone)


def _can_be_copied(tensor: torch.Tensor) -> bool:
    return type(tensor) in ORDINARY_TENSORS and has_plain_data(tensor)


def _restore(saved: _Saved) -> bool:
    tensor, memory, values = saved.tensor, saved.memory, saved.values
    has_moved = tensor.untyped_storage() is not memory.untyped_storage() or tensor.shape != memory.shape
    has_other_values = values is not None and not _are_identical(memory, values)
    has_other_grad = _grad(tensor) is not saved.grad
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if has_moved:
            tensor.data = memory
        if values is not None and has_other_values:
            tensor.copy_(values)
        if has_other_grad:
            tensor.grad = saved.grad
        if tensor.is_leaf and tensor.requires_grad != saved.requires_grad:
            tensor.requires_grad_(saved.requires_grad)
    return has_moved or has_other_values or has_other_grad


def _are_identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    # Only bytes show that a NaN is unchanged, but they take longer to compare.
    return torch.equal(first.cpu(), second) or bytes_of(first) == bytes_of(second)


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else internals.version(tensor)


def _grad(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None
