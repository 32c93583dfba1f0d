"""Whether a weight's memory is open to another library. A NumPy or DLPack view writes without a word to torch."""

import gc
import time
import weakref
from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from torch_modcache import internals

_SECONDS_A_SEARCH_SERVES = 2.0


class Holders(NamedTuple):
    """Counts of references. Whoever has a view of the memory adds to one of them."""

    of_storage: int
    of_tensor: int


class _Tensors(NamedTuple):
    """Python's tensors on one storage."""

    holders_of_storage: int
    ids: set[int]
    any_held_by_c: bool  # as by a DLPack capsule, or by an operator that is running


_own_views: Counter[int] = Counter()  # by storage
_searched_at, _found = 0.0, dict[int, _Tensors]()


def note_own_view(view: torch.Tensor) -> None:
    """Nobody writes through this one."""
    storage = internals.storage_address(view)
    _own_views[storage] += 1
    weakref.finalize(view, _forget_own_view, storage)


def _forget_own_view(storage: int) -> None:
    _own_views[storage] -= 1
    if not _own_views[storage]:
        del _own_views[storage]


def holders_of(weight: torch.Tensor) -> Holders:
    """Those beside the weight itself, its base, and Python's objects for it and its storage."""
    storage = internals.storage_impl(weight.untyped_storage())
    expected = 2 + (internals.base(weight) is not None) + _own_views[storage]
    # Torch exports no tensor that needs gradients, only detached views of it.
    of_tensor = 0 if weight.requires_grad else internals.use_count(weight) - 1
    return Holders(max(internals.storage_use_count(storage) - expected, 0), of_tensor)


def may_be_exported(weight: torch.Tensor) -> bool:
    if not any(holders_of(weight)):
        return False
    storage = internals.storage_address(weight)
    tensors = _tensors_on(storage)
    if tensors is None or id(weight) not in tensors.ids:  # `gc.freeze` hides them
        return True
    # A NumPy view holds a tensor that is like any other, but taking one fixes the size of the storage.
    others = len(tensors.ids - {id(weight), id(internals.base(weight))}) - _own_views[storage]
    return tensors.any_held_by_c or (others > 0 and not weight.untyped_storage().resizable())


def _tensors_on(storage: int) -> _Tensors | None:
    """A search takes some 50 ms, so one serves all the weights that ask soon after it, once each."""
    global _searched_at, _found
    known = _found.pop(storage, None)
    is_recent = time.monotonic() - _searched_at < _SECONDS_A_SEARCH_SERVES
    if known and is_recent and known.holders_of_storage == internals.storage_use_count(storage):
        return known
    _found, _searched_at = _search(), time.monotonic()
    return _found.pop(storage, None)


def _search() -> dict[int, _Tensors]:
    kinds, by_storage = (torch.Tensor, torch.nn.Parameter), defaultdict(list)
    for one in gc.get_referrers(*kinds):
        if type(one) in kinds and internals.has_storage(one):
            by_storage[internals.storage_address(one)].append(one)
    found = {}
    for storage, tensors in by_storage.items():
        views = Counter(id(internals.base(one)) for one in tensors)  # each holds its base
        is_held = any(not one.requires_grad and internals.use_count(one) > 1 + views[id(one)] for one in tensors)
        found[storage] = _Tensors(internals.storage_use_count(storage), set(map(id, tensors)), is_held)
    return found
