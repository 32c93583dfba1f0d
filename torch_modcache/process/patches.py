"""Changes to torch and to the user's state that last only while the package traces or compiles."""

import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch_modcache.process.concurrency import on_fork

REMOVED = object()


class _Patch(NamedTuple):
    thread: int
    undo: Callable[[], Any]


_active: dict[object, _Patch] = {}


@contextmanager
def undone_afterwards(undo: Callable[[], Any]) -> Iterator[None]:
    """Also in a child that another thread forks meanwhile, where this block never ends."""
    _active[token := object()] = _Patch(threading.get_ident(), undo)
    try:
        yield
    finally:
        undo()
        del _active[token]


@contextmanager
def entries_replaced(table: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> Iterator[None]:
    """A value of REMOVED takes its key out of the table."""
    before = {key: table.get(key, REMOVED) for key in entries}
    with undone_afterwards(lambda: _update(table, before)):
        _update(table, entries)
        yield


@contextmanager
def attribute_replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    with undone_afterwards(lambda: setattr(owner, name, before)):
        setattr(owner, name, value)
        yield


def _update(table: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> None:
    for key, value in entries.items():
        if value is REMOVED:
            table.pop(key, None)
        else:
            table[key] = value


def _undo_other_threads_patches() -> None:
    for token, patch in reversed(list(_active.items())):
        if patch.thread != threading.get_ident():
            del _active[token]
            patch.undo()


on_fork(after_in_child=_undo_other_threads_patches)
