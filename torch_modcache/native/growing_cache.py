"""The library's buffer for key/value tensors that are alike."""

import weakref
from array import array
from collections.abc import Sequence

import torch

from torch_modcache.native.library import library, take_tensors, tensor_array


class GrowingCache:
    def __init__(self, tensors: Sequence[torch.Tensor], dim: int) -> None:
        """It starts as a copy of the tensors."""
        self._native, self._count, given = library(), len(tensors), tensor_array(tensors)
        handles = _handles_into(given)
        self._handle = self._native.c.modcache_new_cache(handles.buffer_info()[0], len(handles), dim)
        if not self._handle:
            raise self._native.error()
        weakref.finalize(self, self._native.c.modcache_free_cache, self._handle).atexit = False

    def append(self, rows: "Sequence[torch.Tensor] | array[int]", length: int) -> None:
        """Each tensor then keeps its last `length` rows. An array has handles, which stay the caller's."""
        if isinstance(rows, array):
            handles = rows
        else:
            given = tensor_array(rows)
            handles = _handles_into(given)
        if len(handles) != self._count:
            raise ValueError("the cache has another number of tensors")
        if self._native.c.modcache_append_rows(self._handle, handles.buffer_info()[0], length):
            raise self._native.error()

    def stacked(self) -> torch.Tensor:
        """A view of all the tensors, which later rows leave as it is."""
        if not (handle := self._native.c.modcache_view_of_cache(self._handle)):
            raise self._native.error()
        return take_tensors([handle])[0]


def _handles_into(tensors: "array[int]") -> "array[int]":
    start, count = tensors.buffer_info()
    return array("Q", range(start, start + count * tensors.itemsize, tensors.itemsize))
