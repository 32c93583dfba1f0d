"""Ctrl-C at safe moments only."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class _Interrupt(threading.local):
    deliver: Callable[[], Any] | None = None  # set while a Ctrl-C is waiting
    check: Callable[[], Any] | None = None
    imports_at_start = 0  # a model may be called while its own module is being imported


_interrupt = _Interrupt()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Makes Ctrl-C wait for `deliver_interrupt`, or for the end of the block.

    In the middle of an import it would leave a module half made, and in the middle of a trace one of torch's modes
    active, for the rest of the process. A second Ctrl-C waits only for an import.
    """
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return

    def defer(number: int, frame: FrameType | None) -> None:
        is_repeated = _interrupt.deliver is not None
        _interrupt.deliver = lambda: previous(number, frame)
        if is_repeated:
            deliver_interrupt()

    signal.signal(signal.SIGINT, defer)
    outer, _interrupt.imports_at_start = _interrupt.imports_at_start, _imports_under_way()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        _interrupt.imports_at_start = outer
        _deliver()


@contextmanager
def checked_at_safe_points(check: Callable[[], Any]) -> Iterator[None]:
    """`check` runs wherever Ctrl-C could be delivered in this thread, and may raise."""
    outer, _interrupt.check = _interrupt.check, check
    try:
        yield
    finally:
        _interrupt.check = outer


def deliver_interrupt() -> None:
    """For a place where an exception is as harmless as an operator's own."""
    if _interrupt.check:
        _interrupt.check()
    if _interrupt.deliver and _imports_under_way() <= _interrupt.imports_at_start:
        _deliver()


def _deliver() -> None:
    deliver, _interrupt.deliver = _interrupt.deliver, None
    if deliver:
        deliver()


def _imports_under_way() -> int:
    return sum(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(sys._getframe()))
