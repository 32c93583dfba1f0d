"""Tells a program that ends by itself from one that is killed."""

from collections.abc import Callable
from multiprocessing.util import Finalize


def at_normal_exit(callback: Callable[[], None]) -> Callable[[], None]:
    """As `atexit.register`, which a worker of `multiprocessing` passes over. Returns a function that cancels it.

    The callback is not run when a signal ends the process, nor in a child that is forked later.
    """
    return Finalize(None, callback, exitpriority=0).cancel
