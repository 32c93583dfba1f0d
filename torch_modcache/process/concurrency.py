"""Locks and background tasks that are safe across a fork.

A forked child has only the thread that forked. Whatever the other threads held or were doing must be set right there.
docs/internals/threads.md lists every lock with its owner, in the order in which they may be taken.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar
from weakref import WeakSet

Result = TypeVar("Result")

_locks: WeakSet[Any] = WeakSet()
_tasks: "WeakSet[Task[Any]]" = WeakSet()


def new_lock() -> "threading.RLock":
    """A reentrant lock that a forked child finds free, unless the forking thread itself holds it."""
    _locks.add(lock := threading.RLock())
    return lock


class Task(Future[Result], Generic[Result]):
    """Work that another thread does. A forked child finds it cancelled, and so knows to ask again."""

    def __init__(self) -> None:
        super().__init__()
        _tasks.add(self)

    def _abandon(self) -> None:
        self._condition = threading.Condition()  # a thread that is gone may hold the old one
        if not self.done():
            Future.__init__(self)  # which drops its waiters and callbacks, and lets a running task be cancelled
            self.cancel()
            self.set_running_or_notify_cancel()


def on_fork(**handlers: Callable[[], Any]) -> None:
    """As `os.register_at_fork`, where the system can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def _free_locks_and_cancel_tasks() -> None:
    for lock in list(_locks):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    for task in list(_tasks):
        task._abandon()


on_fork(after_in_child=_free_locks_and_cancel_tasks)
