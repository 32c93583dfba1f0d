"""The words inside Python's objects that change whenever the objects do. The library compares thousands of them in
the time that Python takes for a hundred.

Each lies in the fixed part of an object that the caller keeps alive, so reading it is safe. Where they lie is checked,
and on an interpreter that fails the check there are none.
"""

import ctypes
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from functools import cache
from types import CellType, FunctionType
from typing import Any

from torch_modcache.guards.dict_stamps import sees_every_change
from torch_modcache.guards.structure import instance_dict
from torch_modcache.native.library import library, why_missing

_WORD = ctypes.sizeof(ctypes.c_size_t)
_TYPE = _WORD  # after the count of references
_SIZE = (2 * _WORD, 3 * _WORD)  # among these two is a container's length, and a dict's version
_CONTAINERS: tuple[Any, ...] = (dict, OrderedDict, list, set, frozenset, tuple, deque)
_MANAGED_DICT_FLAG, _MANAGED_DICT = 1 << 4, -3 * _WORD  # such a dict's place is before its owner


class ObjectWords:
    def __init__(self, addresses: Iterable[int]) -> None:
        self._addresses = array("Q", sorted(set(addresses)))
        self._start, self._count = self._addresses.buffer_info()
        self._c = library().c

    def read(self) -> bytes:
        words = ctypes.create_string_buffer(self._count * _WORD)
        self._c.modcache_read_words(self._start, self._count, words)
        return words.raw

    def are(self, words: bytes) -> bool:
        """`words` are from `read`."""
        return bool(self._c.modcache_words_are(self._start, self._count, words))


def words_in(
    dicts: Sequence[dict[Any, Any]],
    empties: Sequence[Any],
    functions: Sequence[FunctionType],
    cells: Sequence[CellType],
    instances: Sequence[Any],
) -> ObjectWords | None:
    """They cover a dict's contents, a function's code and defaults, and an instance's class and choice of dict."""
    if why_missing() or not _is_known_interpreter() or any(type(one) not in _CONTAINERS for one in empties):
        return None
    addresses = [id(one) + offset for one in (*dicts, *empties) if type(one) is not tuple for offset in _SIZE]
    addresses += [id(function) + offset for function in functions for offset in _parts_of_functions()]
    addresses += [id(cell) + _SIZE[0] for cell in cells]
    for instance in instances:
        kind = type(instance)
        place = _MANAGED_DICT if kind.__flags__ & _MANAGED_DICT_FLAG else max(kind.__dictoffset__, 0)
        if id(instance_dict(instance)) != _word(instance, place):
            return None
        addresses += id(instance) + _TYPE, id(instance) + place
    return ObjectWords(addresses) if all(type(function) is FunctionType for function in functions) else None


def _word(holder: Any, offset: int) -> int:
    return ctypes.c_size_t.from_address(id(holder) + offset).value


@cache
def _parts_of_functions() -> list[int]:
    def sample(first: int = 0, *, second: int = 0) -> None: ...

    parts = set(map(id, (sample.__code__, sample.__defaults__, sample.__kwdefaults__)))
    return [offset for offset in range(0, FunctionType.__basicsize__, _WORD) if _word(sample, offset) in parts]


@cache
def _is_known_interpreter() -> bool:
    def sizes(containers: list[Any]) -> list[list[int]]:
        return [[_word(one, offset) for offset in _SIZE] for one in containers]

    cell, filled = (
        CellType(None),
        [kind.fromkeys("abc") if issubclass(kind, dict) else kind("abc") for kind in _CONTAINERS],
    )
    return (
        (_word(cell, _TYPE), _word(cell, _SIZE[0])) == (id(CellType), id(None))
        and len(_parts_of_functions()) == 3
        and all(3 in words for words in sizes(filled))
        and sees_every_change(sizes)
    )
