"""Makes a fork wait for work that its child could not recover from, and keeps OpenMP usable in the child."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from functools import cache

from torch_modcache import internals
from torch_modcache.process.concurrency import on_fork

# Not for ever, because the work may itself be waiting for the thread that forks.
PATIENCE_SECONDS = 15.0
_OMP_PAUSE_SOFT = 1


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.busy: list[int] = []  # the threads inside `fork_delayed`
        self.waiting_forks = 0

    def before_fork(self) -> None:
        self.changed.acquire()  # held until the fork is over, so that no thread enters meanwhile
        self.waiting_forks += 1
        try:
            self.changed.wait_for(lambda: set(self.busy) <= {threading.get_ident()}, PATIENCE_SECONDS)
        finally:
            self.waiting_forks -= 1

    def after_fork_in_parent(self) -> None:
        self.changed.notify_all()
        self.changed.release()

    def after_fork_in_child(self) -> None:
        self.changed, self.waiting_forks = threading.Condition(), 0
        self.busy = [thread for thread in self.busy if thread == threading.get_ident()]


_gate = _Gate()
on_fork(before=_gate.before_fork, after_in_parent=_gate.after_fork_in_parent, after_in_child=_gate.after_fork_in_child)


@contextlib.contextmanager
def fork_delayed(brief: bool = False) -> Iterator[None]:
    """Around work that imports modules or holds a library's own locks, which a child would inherit half done.

    A fork that is already waiting goes first, unless the work is `brief`.
    """
    thread = threading.get_ident()
    with _gate.changed:
        _gate.changed.wait_for(lambda: brief or thread in _gate.busy or not _gate.waiting_forks)
        _gate.busy.append(thread)
    try:
        yield
    finally:
        with _gate.changed:
            _gate.busy.remove(thread)
            _gate.changed.notify_all()


def fork_would_wait() -> bool:
    return not set(_gate.busy) <= {threading.get_ident()}


@cache
def end_openmp_threads_at_each_fork() -> None:
    """A child waits for ever for the threads of GNU OpenMP's pool, which it does not have.

    Our code and checks can start that pool where the plain model would not. The parent starts it again when needed.
    """
    with contextlib.suppress(OSError, AttributeError):  # torch was built without OpenMP
        pause = ctypes.CDLL(internals.native_library).omp_pause_resource_all
        on_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
