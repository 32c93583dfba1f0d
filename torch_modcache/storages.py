"""Storages that borrow their memory, from a mapped file or from a buffer of ours, as loaded weights often do."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import torch

from torch_modcache import internals

_SOLE_USER, _LENDER = "_modcache_sole_user", "_modcache_lender"  # attributes of a storage, which live as long as it
_HANDLE_WORDS = range(2, 5)  # of a StorageImpl, after its vtable and its counts: an address, a deleter and a context
_WORDS = 10


class _Fields(NamedTuple):
    """Positions among the words of a StorageImpl. They depend on the C++ library and on torch's version."""

    deleter: int
    context: int  # what the deleter is called with
    allocator: int
    cpu_allocator: int  # a value
    slice_deleter: int  # a value


def declare_sole_user(tensor: torch.Tensor) -> torch.Tensor:
    """Says that nothing reaches the borrowed memory of this tensor except through its storage."""
    setattr(tensor.untyped_storage(), _SOLE_USER, True)
    return tensor


def present_as_owner(storage: torch.UntypedStorage) -> bool:
    """Makes a borrowing storage look like one that owns its memory, which copy-on-write asks for. Nothing moves.

    Torch takes a storage for an owner if its deleter's context is its address, and offers no way to set that. So the
    real deleter goes to another storage, which lives as long as this one, and this one gets an idle deleter.

    False: others may write the memory, or this torch lays a storage out in an unknown way.
    """
    if storage.device.type != "cpu" or storage.is_shared() or not (fields := _fields()):
        return False
    words = _words_of(storage)
    if not (getattr(storage, _SOLE_USER, False) or _is_part_of_a_private_mapping(words, fields)):
        return False
    address = words[_HANDLE_WORDS.start]
    lender = internals.storage_at(address, storage.device, storage.nbytes())
    setattr(storage, _LENDER, lender)  # first, so that an interrupt cannot free the memory
    theirs = _words_of(lender)
    words[fields.deleter], theirs[fields.deleter] = theirs[fields.deleter], words[fields.deleter]
    words[fields.context], theirs[fields.context] = address, words[fields.context]
    words[fields.allocator] = words[fields.allocator] or fields.cpu_allocator  # for a lazy clone that is written
    return True


def _is_part_of_a_private_mapping(words: Any, fields: _Fields) -> bool:
    """As safetensors and `torch.load(mmap=True)` make them."""
    if words[fields.deleter] != fields.slice_deleter:
        return False
    whole = internals.storage_of_impl(words[fields.context])
    return bool(whole.is_shared() and whole.filename is None)  # any mapping counts as shared, but only those have names


def _words_of(storage: torch.UntypedStorage) -> Any:
    return (ctypes.c_size_t * _WORDS).from_address(internals.storage_impl(storage))


@cache
def _fields() -> _Fields | None:
    """Found by comparing three storages whose contents are known."""
    owner = torch.UntypedStorage(8, device="cpu")
    address = owner.data_ptr()
    part, borrower = owner[0:8], internals.storage_at(address, owner.device, 8)
    columns = list(zip(*map(_words_of, (owner, part, borrower)), strict=True))
    contexts = [n for n in _HANDLE_WORDS if columns[n] == (address, internals.storage_impl(owner), 0)]
    deleters = [n for n in _HANDLE_WORDS if len({0, *columns[n]}) == 4]
    allocators = [
        n for n, (own, parts, none) in enumerate(columns) if own == parts and own and own % 8 == 0 and not none
    ]
    if columns[_HANDLE_WORDS.start] != (address,) * 3 or not len(contexts) == len(deleters) == len(allocators) == 1:
        return None
    return _Fields(deleters[0], contexts[0], allocators[0], columns[allocators[0]][0], columns[deleters[0]][1])
