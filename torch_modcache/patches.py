"""Changes to torch that last only while the package traces or compiles."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

REMOVED = object()


@contextmanager
def entries_replaced(table: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> Iterator[None]:
    """A value of REMOVED takes its key out of the table."""
    before = {key: table.get(key, REMOVED) for key in entries}
    try:
        _update(table, entries)
        yield
    finally:
        _update(table, before)


@contextmanager
def attribute_replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)


def _update(table: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> None:
    for key, value in entries.items():
        if value is REMOVED:
            table.pop(key, None)
        else:
            table[key] = value
