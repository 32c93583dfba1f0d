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
        self.handle = self._native.c.modcache_new_cache(handles.buffer_info()[0], len(handles), dim)
        if not self.handle:
            raise self._native.error()
        weakref.finalize(self, self._native.c.modcache_free_cache, self.handle).atexit = False

    def append(self, rows: Sequence[torch.Tensor], length: int) -> None:
        """Each tensor then keeps its last `length` rows."""
        if len(rows) != self._count:
            raise ValueError("the cache has another number of tensors")
        given = tensor_array(rows)
        handles = _handles_into(given)
        if self._native.c.modcache_append_rows(self.handle, handles.buffer_info()[0], length):
            raise self._native.error()

    def stacked(self) -> torch.Tensor:
        """A view of all the tensors, which later rows leave as it is."""
        if not (handle := self._native.c.modcache_view_of_cache(self.handle)):
            raise self._native.error()
        return take_tensors([handle])[0]


class CachesOfACall:
    """A call of programs reads these itself, and leaves its new rows in their spare room."""

    def __init__(self, caches: list[GrowingCache]) -> None:
        self._native, self._caches = library(), caches  # which keeps the handles valid
        self.handles = array("Q", [cache.handle for cache in caches])

    def keep_rows(self, lengths: Sequence[int]) -> None:
        """After the call. Each tensor then keeps its last rows, as after `append`."""
        for handle, length in zip(self.handles, lengths, strict=True):
            if self._native.c.modcache_keep_rows(handle, length):
                raise self._native.error()


def _handles_into(tensors: "array[int]") -> "array[int]":
    start, count = tensors.buffer_info()
    return array("Q", range(start, start + count * tensors.itemsize, tensors.itemsize))
