"""Ctrl-C at safe moments only."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class _Interrupt(threading.local):
    deliver: Callable[[], Any] | None = None  # set while a Ctrl-C is waiting
    check: Callable[[], Any] | None = None
    imports_at_start = 0  # a model may be called while its own module is being imported


_interrupt = _Interrupt()


class _AfterImports:
    """A handler of Ctrl-C that passes it on at once, or if an import is under way, as soon as that has ended."""

    def __init__(self, previous: Callable[[int, FrameType | None], Any]) -> None:
        self._previous, self._imports_at_start = previous, len(_imports_under_way())
        self._is_waiting = self._is_tracing = self.has_ended = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        imports = _imports_under_way()[self._imports_at_start :]
        if self.has_ended or not imports:
            self._pass_on(frame)
            return
        self._is_waiting = True
        if sys.gettrace() is None:  # a debugger keeps its hook, and Ctrl-C then waits for the end of the block
            self._is_tracing = True
            imports[0].f_trace, imports[0].f_trace_lines = self._on_event, False
            sys.settrace(lambda *_: None)  # without which a frame's own hook is not called

    def end(self) -> None:
        self.has_ended = True
        self._replace(self, self._previous)
        if self._is_waiting:
            self._pass_on(sys._getframe())

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and self._is_waiting:
            self._pass_on(frame)
        return self._on_event

    def _pass_on(self, frame: FrameType | None) -> None:
        if self._is_tracing:
            sys.settrace(None)
        self._is_waiting = self._is_tracing = False
        # Removed first, because the exception may come just where the block is being entered or left.
        was_installed = self._replace(self, self._previous)
        self._previous(signal.SIGINT, frame)
        if was_installed and not self.has_ended:
            self._replace(self._previous, self)

    @staticmethod
    def _replace(old: Any, new: Any) -> bool:
        """Unless the program has installed a handler of its own meanwhile."""
        if is_installed := signal.getsignal(signal.SIGINT) is old:
            signal.signal(signal.SIGINT, new)
        return is_installed


@contextmanager
def imports_uninterrupted() -> Iterator[None]:
    """Makes Ctrl-C wait for the end of an import, which it would leave half done for the rest of the process.

    Torch imports sympy and its compilers lazily, from inside ordinary functions. So this goes around all work that is
    done for the first time, including the model's own forward. It takes some microseconds, which a steady call lacks.
    """
    previous = signal.getsignal(signal.SIGINT)
    is_nested = isinstance(previous, _AfterImports) and not previous.has_ended
    if is_nested or not _is_main_thread() or not callable(previous):
        yield
        return
    signal.signal(signal.SIGINT, handler := _AfterImports(previous))
    try:
        yield
    finally:
        handler.end()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Makes Ctrl-C wait for `deliver_interrupt`, or for the end of the block.

    In the middle of an import it would leave a module half made, and in the middle of a trace one of torch's modes
    active, for the rest of the process. A second Ctrl-C waits only for an import.
    """
    previous = signal.getsignal(signal.SIGINT)
    if not _is_main_thread() or not callable(previous):
        yield
        return

    def defer(number: int, frame: FrameType | None) -> None:
        is_repeated = _interrupt.deliver is not None
        _interrupt.deliver = lambda: previous(number, frame)
        if is_repeated:
            deliver_interrupt()

    signal.signal(signal.SIGINT, defer)
    outer, _interrupt.imports_at_start = _interrupt.imports_at_start, len(_imports_under_way())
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
    if _interrupt.deliver and len(_imports_under_way()) <= _interrupt.imports_at_start:
        _deliver()


def _deliver() -> None:
    deliver, _interrupt.deliver = _interrupt.deliver, None
    if deliver:
        deliver()


def _is_main_thread() -> bool:
    """No other gets signals."""
    return threading.current_thread() is threading.main_thread()


def _imports_under_way() -> list[FrameType]:
    """Their frames, from the outermost."""
    found: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "_find_and_load":
            found.insert(0, frame)
        frame = frame.f_back
    return found
