"""What a forward does to the containers and objects that it is given, such as a key/value cache.

The changes travel with the result, as an outcome, and a plan repeats them on each call's own objects.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from torch_modcache.guards.guards import same
from torch_modcache.guards.structure import attributes_of, is_simple_class, native_base

# Keys and values in turn, or a list's items; then names and attributes in turn.
Contents = tuple[tuple[Any, ...], tuple[Any, ...]]
# The result, and each changed container with what it now holds. Plain tuples, since plans take them apart.
Outcome = tuple[Any, tuple[tuple[Any, Contents], ...]]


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


def _contents(container: Any) -> Contents:
    if type(container) is list:
        return tuple(container), ()
    kind: Any = type(container)
    base: Any = native_base(kind)
    items = base.items(container) if isinstance(container, dict) else ()
    return tuple(chain.from_iterable(items)), tuple(chain.from_iterable(attributes_of(container).items()))


def _are_same(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    return len(old) == len(new) and all(map(same, old, new))
