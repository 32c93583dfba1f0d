"""Takes a call apart in a few passes of C, if it has the very containers of an earlier one.

So it is with each token of `generate`, whose key/value cache has new tensors in the same objects.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

from torch_modcache import internals
from torch_modcache.guards.structure import (
    LEAF,
    MAPPING,
    OBJECT,
    SEQUENCE,
    TENSOR,
    Flattened,
    Outline,
    is_simple_class,
    native_base,
    slot_names,
)

_dict_of = attrgetter("__dict__")
Picker = Callable[[Sequence[Any]], Sequence[Any]]


class Unrepeatable(Exception):
    pass


def picker(positions: Sequence[int]) -> Picker:
    return itemgetter(*positions) if len(positions) > 1 else lambda items: [items[n] for n in positions]


class Repeat:
    """It holds the call's containers, except for `args` and `kwargs`, which are new each time."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], parts: Flattened) -> None:
        """`parts` are those of `(args, kwargs)`, and their tensors are ordinary. Raises Unrepeatable."""
        self._outline, self._classes, self._containers = parts.outline, parts.classes, parts.containers[1:]
        if parts.containers[0] is not kwargs:
            raise Unrepeatable
        self._names = list(kwargs)
        # Lists and views of dicts, which show what the containers hold at any time.
        self._tables: list[Collection[Any]] = []
        self._keys: list[Collection[Any]] = []
        self._owners: list[Any] = []
        self._count = len(args) + len(kwargs)
        places: dict[str, list[int]] = {TENSOR: [], LEAF: [], OBJECT: []}
        of_args, of_kwargs = parts.outline[2]
        self._note([*args, *kwargs.values()], [*of_args[2], *(part for _, part in of_kwargs[2])], 0, places)
        if len(places[TENSOR]) != len(parts.tensors):  # one of them comes twice
            raise Unrepeatable
        self._tensors, self._leaves, self._objects = (picker(places[tag]) for tag in (TENSOR, LEAF, OBJECT))
        items = self._items(args, kwargs)
        self._types, self._same_objects = list(map(type, items)), self._objects(items)
        self._lengths, self._same_keys = list(map(len, self._tables)), list(chain.from_iterable(self._keys))
        self._dicts = list(map(_dict_of, self._owners))
        any_size = [[None] * tensor.ndim for tensor in parts.tensors]
        guards = internals.TensorGuards(*parts.tensors, dynamic_dims_sizes=any_size, dynamic_dims_strides=any_size)
        self._are_of_the_same_kinds = guards.check

    def parts_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flattened | None:
        """None unless the outline is the same, and the tensors are of the same kinds and have no attributes."""
        items = self._items(args, kwargs)
        if not (
            list(map(type, items)) == self._types
            and list(kwargs) == self._names
            and list(map(len, self._tables)) == self._lengths
            and all(map(is_, self._objects(items), self._same_objects))
            and all(map(is_, map(_dict_of, self._owners), self._dicts))
            and list(chain.from_iterable(self._keys)) == self._same_keys
        ):
            return None
        tensors = self._tensors(items)
        if len(set(map(id, tensors))) < len(tensors) or any(map(_dict_of, tensors)):
            return None
        if not self._are_of_the_same_kinds(*tensors):
            return None
        parts = Flattened.__new__(Flattened)
        parts.outline, parts.classes, parts.containers = self._outline, self._classes, [kwargs, *self._containers]
        parts.tensors, parts.leaves = list(tensors), list(self._leaves(items))
        return parts

    def _items(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [*args, *kwargs.values(), *chain.from_iterable(self._tables)]

    def _note(self, items: list[Any], outlines: Sequence[Outline], first: int, places: dict[str, list[int]]) -> None:
        """In the order in which `Flattened` lists them. `first` is the position of these among all items."""
        for position, (item, outline) in enumerate(zip(items, outlines, strict=True), first):
            places.get(outline[0], places[OBJECT]).append(position)
            for table, inner in self._tables_in(item, outline):
                self._tables.append(table)
                self._count += len(inner)
                self._note(list(table), inner, self._count - len(inner), places)

    def _tables_in(self, item: Any, outline: Outline) -> list[tuple[Collection[Any], Sequence[Outline]]]:
        tag = outline[0]
        kind: Any = type(item)
        if tag == SEQUENCE:
            if kind is not list and (kind is not tuple or any(part[0] != LEAF for part in outline[2])):
                raise Unrepeatable  # holding it would keep its tensors alive
            return [(item, outline[2])]
        if tag not in (MAPPING, OBJECT):
            return []
        if slot_names(kind) or (tag == OBJECT and not is_simple_class(kind)):
            raise Unrepeatable
        tables = []
        if tag == MAPPING:
            tables.append(self._values_of(item, OrderedDict if native_base(kind) is OrderedDict else dict, outline[2]))
        if hasattr(item, "__dict__"):
            self._owners.append(item)
            tables.append(self._values_of(item.__dict__, dict, outline[3]))
        return tables

    def _values_of(self, mapping: Any, base: Any, pairs: Outline) -> tuple[Collection[Any], Sequence[Outline]]:
        self._keys.append(base.keys(mapping))
        return base.values(mapping), [part for _, part in pairs]
