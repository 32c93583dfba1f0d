"""Tells quickly whether the Python state behind a plan is as it was, and what has changed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, repeat
from operator import attrgetter, is_
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.guards import dict_stamps
from torch_modcache.guards.object_words import ObjectWords, words_in
from torch_modcache.guards.structure import PLAIN, leaf_key
from torch_modcache.guards.tensor_guards import TensorGuards

MISSING = object()
# By name: what a trace puts among the user's globals for a while, and which is no part of the user's state.
STAND_INS: dict[str, Any] = {}
_FUNCTION_PARTS = attrgetter("__code__", "__defaults__", "__kwdefaults__")
_CELL_CONTENTS = attrgetter("cell_contents")


def same(old: Any, new: Any) -> bool:
    return old is new or (type(old) in PLAIN and type(old) is type(new) and leaf_key(old) == leaf_key(new))


class WatchedDict:
    __slots__ = ("is_namespace", "items", "live", "names", "path", "unguarded")

    def __init__(
        self,
        path: str,
        live: dict[Any, Any],
        names: frozenset[str] | None,
        is_namespace: bool,
        unguarded: Collection[str] = (),
    ) -> None:
        """Only `names` matter; None means every key. In a namespace, an assignment to a name stores straight here."""
        self.path, self.live, self.names, self.is_namespace = path, live, names, is_namespace
        self.unguarded = unguarded
        if unguarded and names is not None:
            self.names = names.difference(unguarded)
        self.items = self.select()

    def select(self) -> dict[Any, Any]:
        live = self.live
        if self.names is None:
            selected = dict(dict.items(live))
            for name in (internals.CALL_OVERRIDE, *self.unguarded):
                selected.pop(name, None)
            return selected
        # Going through the smaller of the two is much faster. Most objects have a dozen keys, against a thousand names.
        shared = self.names.intersection(dict.keys(live)) if len(live) < len(self.names) else live.keys() & self.names
        return {
            name: value
            for name in sorted(shared)
            if (value := dict.get(live, name, MISSING)) is not MISSING and value is not STAND_INS.get(name, MISSING)
        }

    def restore(self, key: Any) -> None:
        if key in self.items:
            self.live[key] = self.items[key]
        else:
            self.live.pop(key, None)

    def changed_keys(self) -> list[Any]:
        old, new = self.items, self.select()
        changed = [key for key in {**old, **new} if not same(old.get(key, MISSING), new.get(key, MISSING))]
        # A set compares as a dict does, by hash first. The keys of an optimizer's state are tensors.
        return changed or [key for key, other in zip(old, new, strict=True) if key not in {other}]


@dataclass
class Probe:
    """State that is not kept in a dict, a list or a cell."""

    path: str
    read: Callable[[], Any]
    write: Callable[[Any], Any] | None = None
    guarded: bool = True  # False: others may change it freely, but forward may not
    holder: Any = None  # None: no other thread is expected to change it
    name: str | None = None  # if it is an attribute

    def __post_init__(self) -> None:
        self.value = self.read()

    def holds(self) -> bool:
        return same(self.value, self.read())


class Cell(NamedTuple):
    path: str
    name: str
    cell: CellType
    contents: Any


class Change(NamedTuple):
    path: str
    holder: Any  # the dict, container or cell that has changed
    undo: Callable[[], Any] | None
    key: Any = None
    is_assignable: bool = False  # whether an assignment to the key, as an attribute or a variable, makes this change
    value: Any = None


class Guards:
    def __init__(self) -> None:
        self.dicts: list[WatchedDict] = []
        # Lazy imports and caches change these, which is no effect of forward.
        self.library_dicts: list[WatchedDict] = []
        self.empties: list[Any] = []
        self.empty_paths: list[str] = []
        self.sequences: list[tuple[str, Any, list[Any]]] = []
        self.cells: list[Cell] = []
        self.functions: list[FunctionType] = []
        self.instances: list[Any] = []
        self.probes: list[Probe] = []

    def seal(self, tensors: list[torch.Tensor]) -> None:
        """Lays the checks out so that each kind runs in one pass of C."""
        self._watched = self.dicts + self.library_dicts
        self._live = [watched.live for watched in self._watched]
        self._stamps_of = dict_stamps.fastest_reliable()
        self._versions = self._stamps_of(self._live)
        self._containers = [live for _, live, _ in self.sequences]
        self._lengths = list(map(len, self._containers))
        self._cells = [watched.cell for watched in self.cells]
        self._items, self._parts = list(chain.from_iterable(self._containers)), list(self._current_parts())
        self._types = list(map(type, self.instances))
        # `vars` is quicker, but would run the `__getattribute__` that a class may have.
        self._ordinary = [one for one in self.instances if type(one).__getattribute__ is object.__getattribute__]
        self._special = [one for one in self.instances if type(one).__getattribute__ is not object.__getattribute__]
        self._instance_dicts = list(self._current_dicts())
        self._guarded_probes = [probe for probe in self.probes if probe.guarded]
        self._tensor_guards = TensorGuards(tensors)
        self._objects = [
            *(*self._live, *self._versions, *self.empties, *self.functions, *self._cells),
            *(*self._parts, *self.instances),
        ]
        self._words_that_held: bytes | None = None

    @cached_property
    def _words(self) -> ObjectWords | None:
        """While these stay as they are, so does the answer of `_objects_hold`."""
        return words_in(self._live, self.empties, self.functions, self._cells, self.instances)

    def _current_parts(self) -> Any:
        return chain(chain.from_iterable(map(_FUNCTION_PARTS, self.functions)), map(_CELL_CONTENTS, self._cells))

    def _current_dicts(self) -> Any:
        """An assignment to `__dict__` leaves the watched dict as it was."""
        return chain(map(vars, self._ordinary), map(object.__getattribute__, self._special, repeat("__dict__")))

    def hold(self) -> bool:
        words, earlier = self._words, self._words_that_held
        if not (words and earlier and words.are(earlier)):
            now = words.read() if words else b""
            if not self._objects_hold():
                return False
            if words and words.are(now):  # or another thread has been at work meanwhile
                self._words_that_held = now
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(is_, chain.from_iterable(self._containers), self._items))
            and self._tensor_guards.hold()
            and all(map(Probe.holds, self._guarded_probes))
        )

    def _objects_hold(self) -> bool:
        # The model's last call has pushed all of these out of the processor's caches. A copy touches them in a loop
        # so tight that many fetches overlap, which halves the time of the checks below.
        self._objects.copy()
        versions = self._stamps_of(self._live)
        if versions != self._versions:
            # Something was stored, though perhaps under a name that forward never reads.
            for watched, old, new in zip(self._watched, self._versions, versions, strict=True):
                if old != new and watched.changed_keys():
                    return False
            self._versions = versions
        try:
            return (
                not any(self.empties)
                and all(map(is_, self._current_parts(), self._parts))
                and list(map(type, self.instances)) == self._types
                and all(map(is_, self._current_dicts(), self._instance_dicts))
            )
        except ValueError:  # a cell was emptied
            return False

    def changes(self) -> list[Change]:
        """Those since the guards were made."""
        found = []
        for watched in self.dicts:
            for key in watched.changed_keys():
                value = dict.get(watched.live, key)
                if isinstance(value, ModuleType) and key not in watched.items:  # a lazy import
                    continue
                path = f"{watched.path}.{key}" if isinstance(key, str) and key.isidentifier() else watched.path
                undo = partial(watched.restore, key)
                found.append(Change(path, watched.live, undo, key, watched.is_namespace, value))
        for path, container in zip(self.empty_paths, self.empties, strict=True):
            if container:
                found.append(Change(path, container, container.clear))
        for path, container, items in self.sequences:
            if len(container) != len(items) or not all(map(same, items, list(container))):
                found.append(Change(path, container, partial(refill, container, items)))
        for path, name, cell, contents in self.cells:
            if not same(contents, cell.cell_contents):
                undo = partial(setattr, cell, "cell_contents", contents)
                found.append(Change(path, cell, undo, name, True, cell.cell_contents))
        for probe in self.probes:
            if not probe.holds():
                write = partial(probe.write, probe.value) if probe.write else None
                found.append(Change(probe.path, probe.holder, write, probe.name, probe.name is not None))
        return found


def refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):  # an OrderedDict, whose items are its keys
        for key in items:
            container.move_to_end(key)  # type: ignore[attr-defined]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
