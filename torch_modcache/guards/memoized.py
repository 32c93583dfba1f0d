"""Watches the results that `functools.lru_cache` keeps.

A result may have come from anywhere, so a plan holds only for as long as the cache keeps it. Tensors are the exception:
a plan computes them afresh, so it holds for as long as nobody changes the kept ones.
"""

import functools
import gc
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from torch_modcache import internals
from torch_modcache.digests import digest
from torch_modcache.guards.guards import MISSING, WatchedDict, same
from torch_modcache.guards.structure import PLAIN, describe, has_plain_data
from torch_modcache.tensor_bytes import bytes_of

Memoized: Any = type(functools.cache(len))


class Entry:
    """Is one and the same object for as long as a cache keeps this result under its key."""

    def __init__(self, result: Any) -> None:
        self.result = result


_entries: WeakValueDictionary[Any, Entry] = WeakValueDictionary()
_first_states = WeakIdKeyDictionary()


class KeptResults(WatchedDict):
    """Results that are added later do not matter, since no trace has seen them."""

    __slots__ = ("_memoized",)

    def __init__(self, path: str, memoized: Any) -> None:
        self._memoized = memoized
        super().__init__(path, _table_of(memoized), None, False)

    def select(self) -> dict[Any, Any]:
        return {key: result for key, result in _results(self._memoized).items() if not is_recomputed(result)}

    def changed_keys(self) -> list[Any]:
        kept = _results(self._memoized)
        return [key for key, result in self.items.items() if not same(result, kept.get(key, MISSING))]

    def entries(self) -> Iterator[Entry]:
        for key, result in self.items.items():
            entry = _entries.get((self._memoized, key))
            if entry is None or not same(entry.result, result):
                entry = _entries[self._memoized, key] = Entry(result)
            yield entry

    def name_of(self, key: Any) -> str:
        return _name(self._memoized, key if type(key) is tuple else (key,))


def name_of_call(memoized: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """As `KeptResults.name_of` gives for its key. Arguments can be secrets, so it is a digest."""
    key = [*args, *(item for pair in kwargs.items() for item in pair)]
    classes = map(type, (*args, *kwargs.values())) if memoized.cache_parameters()["typed"] else ()
    return _name(memoized, (*key, *classes))


def _name(memoized: Any, key: tuple[Any, ...]) -> str:
    arguments = tuple(item for item in key if type(item) is not object)  # that one marks where the keywords begin
    return digest(describe((memoized, arguments)))[:16]


def _table_of(memoized: Any) -> dict[Any, Any]:
    """The cache has no way to list its contents, other than the one that the garbage collector uses."""
    held = gc.get_referents(memoized)
    start = max(position for position, item in enumerate(held) if item is memoized.__wrapped__)
    table: dict[Any, Any] = next(item for item in reversed(held[:start]) if type(item) is dict)
    return table


def _results(memoized: Any) -> dict[Any, Any]:
    table = dict(_table_of(memoized))
    if memoized.cache_parameters()["maxsize"] is None:
        return table
    # The table of a bounded cache holds links. The collector is shown each link's key, and then its result.
    held, keys, results = iter(gc.get_referents(memoized)), set(map(id, table)), {}
    for item in held:
        if id(item) in keys:
            keys.remove(id(item))
            results[id(item)] = next(held)
    return {key: results[id(key)] for key in table if id(key) in results}


def _leaves(result: Any) -> list[Any]:
    return [leaf for item in result for leaf in _leaves(item)] if isinstance(result, tuple) else [result]


def can_change(result: Any) -> bool:
    return not all(type(leaf) in PLAIN or isinstance(leaf, torch.Tensor) for leaf in _leaves(result))


def is_recomputed(result: Any) -> bool:
    return not can_change(result) and any(isinstance(leaf, torch.Tensor) for leaf in _leaves(result))


def tensors_kept_by(memoized: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(list(_results(memoized).values()), leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and has_plain_data(leaf)]


def has_changed_tensors(memoized: Any) -> bool:
    states = ((tensor, _state_of(tensor)) for tensor in tensors_kept_by(memoized))
    return any(_first_states.setdefault(tensor, state) != state for tensor, state in states)


def _state_of(tensor: torch.Tensor) -> Any:
    """A version misses writes through `.data` and NumPy. To read an accelerator's memory would mean to wait for it."""
    if tensor.is_cpu or tensor.is_inference():
        return tensor.shape, xxhash.xxh3_128_intdigest(bytes_of(tensor))
    return internals.version(tensor)
