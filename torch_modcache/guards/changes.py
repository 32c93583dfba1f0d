"""What a forward does to the containers and objects that it is given, such as a key/value cache.

The changes travel with the result, as an outcome, and a plan repeats them on each call's own objects.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, count
from operator import attrgetter, setitem
from typing import Any

from torch_modcache.guards.guards import same
from torch_modcache.guards.repeats import picker
from torch_modcache.guards.structure import (
    KNOWN,
    LEAF,
    SEQUENCE,
    TENSOR,
    Outline,
    attributes_of,
    builder,
    is_simple_class,
    leaf_count,
    native_base,
)

# Keys and values in turn, or a list's items; then names and attributes in turn.
Contents = tuple[tuple[Any, ...], tuple[Any, ...]]
# The result, and each changed container with what it now holds. Plain tuples, since plans take them apart.
Outcome = tuple[Any, tuple[tuple[Any, Contents], ...]]

_dict_of = attrgetter("__dict__")


def outcome_of(forward: Callable[..., Any], args: Any, kwargs: Any, containers: Sequence[Any]) -> Outcome:
    before = list(map(_contents, containers))
    result = forward(*args, **kwargs)
    states = zip(containers, before, map(_contents, containers), strict=True)
    return result, tuple((container, new) for container, old, new in states if not all(map(_are_same, old, new)))


def result_of(outcome: Outcome) -> Any:
    result, _ = outcome
    return result


def changes_in(outcome: Outcome) -> tuple[tuple[Any, Contents], ...]:
    _, changes = outcome
    return changes


def apply_changes(outcome: Outcome) -> Any:
    """Returns the result."""
    result, changes = outcome
    for container, (items, attributes) in changes:
        kind: Any = type(container)
        if kind is list:
            container[:] = items
            continue
        if is_simple_class(kind) and tuple(held := container.__dict__) == attributes[::2]:
            held.update(zip(attributes[::2], attributes[1::2], strict=True))
            continue
        if isinstance(container, dict):
            base: Any = native_base(type(container))
            base.clear(container)
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(container, key, value)
        for name in attributes_of(container).keys() - attributes[::2]:
            object.__delattr__(container, name)
        for name, value in zip(attributes[::2], attributes[1::2], strict=True):
            object.__setattr__(container, name, value)
    return result


class Assignments:
    """The changes of an outcome that only gives attributes new tensors and leaves, as in a key/value cache.

    They are made without building the outcome, which takes several times as long.
    """

    def __init__(self, result: Outline, owners: list[int], names: list[list[str]], sources: list[int]) -> None:
        """`sources` are positions among the leaves and then the tensors, for each name of each owner."""
        self._build, self._owners, self._values = builder(result), picker(owners), picker(sources)
        self._counts, self._names = list(map(len, names)), list(chain.from_iterable(names))
        self._owner_of_each = picker([owner for owner, some in enumerate(names) for _ in some])
        self._are_simple: bool | None = None  # all calls of a plan have the same classes

    @classmethod
    def of(cls, outcome: Outline, leaves: Sequence[Any]) -> "Assignments | None":
        result, changes = outcome[2]
        owners, names, sources, positions = [], list[list[str]](), [], count(leaf_count(result))
        for owner, contents in (change[2] for change in changes[2]):
            items, attributes = (part[2] if part[0] == SEQUENCE else None for part in contents[2])
            if owner[0] != KNOWN or items != () or attributes is None:
                return None
            owners.append(owner[1])
            names.append([])
            for _, value in zip(attributes[::2], attributes[1::2], strict=True):
                if value[0] not in (LEAF, TENSOR):
                    return None
                names[-1].append(leaves[next(positions)])
                sources.append(next(positions) if value[0] == LEAF else len(leaves) + value[1])
        return cls(result, owners, names, sources)

    def fit(self, containers: list[Any]) -> bool:
        """Whether the owners have these very attributes already."""
        owners = self._owners(containers)
        if self._are_simple is None:
            self._are_simple = all(map(is_simple_class, map(type, owners)))
        dicts = list(map(_dict_of, owners)) if self._are_simple else []
        return list(map(len, dicts)) == self._counts and list(chain.from_iterable(dicts)) == self._names

    def apply(self, tensors: list[Any], leaves: list[Any], containers: list[Any]) -> Any:
        """Returns the result."""
        result, dicts = self._build(tensors, leaves, containers), list(map(_dict_of, self._owners(containers)))
        deque(map(setitem, self._owner_of_each(dicts), self._names, self._values(leaves + tensors)), maxlen=0)
        return result


def _contents(container: Any) -> Contents:
    if type(container) is list:
        return tuple(container), ()
    kind: Any = type(container)
    base: Any = native_base(kind)
    items = base.items(container) if isinstance(container, dict) else ()
    return tuple(chain.from_iterable(items)), tuple(chain.from_iterable(attributes_of(container).items()))


def _are_same(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    return len(old) == len(new) and all(map(same, old, new))
