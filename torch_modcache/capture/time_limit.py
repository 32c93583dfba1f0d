"""Ends a trace that takes too long. Sympy can spend many minutes on one expression of the sizes."""

import ctypes
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch_modcache.errors import TraceTooSlow
from torch_modcache.process.interrupts import checked_at_safe_points
from torch_modcache.reporting.journal import SECONDS_BEFORE_A_WAIT_IS_LOGGED, logger

LIMIT_VARIABLE = "TORCH_MODCACHE_TRACE_SECONDS"
_BASE_SECONDS = 10.0
_SECONDS_FOR_AN_OPERATOR = 0.01
_TIMES_LONGER_AT_FIXED_SIZES = 6  # because after that try, less is compiled
_POLL_SECONDS = 0.05


def limit_for(operators: int, has_dynamic_sizes: bool) -> float:
    """In seconds, for a call that runs so many operators in eager."""
    try:
        seconds = float(os.environ.get(LIMIT_VARIABLE) or _BASE_SECONDS + _SECONDS_FOR_AN_OPERATOR * operators)
    except ValueError:
        raise ValueError(f"{LIMIT_VARIABLE} must be a number of seconds") from None
    return seconds if has_dynamic_sizes else seconds * _TIMES_LONGER_AT_FIXED_SIZES


class _TimeIsUp(BaseException):
    """Not an Exception, so that torch's handlers and a forward's own let it through."""


class Watchdog:
    """Raises the error in the thread that made it, whenever that thread is inside one of the packages too late."""

    def __init__(self, seconds: float, subject: str, error: type[BaseException], packages: tuple[str, ...]) -> None:
        self._seconds, self._subject, self._error, self._packages = seconds, subject, error, packages
        self._thread, self._ended = threading.get_ident(), threading.Event()
        self._start, self._start_of_cpu = time.monotonic(), time.process_time()
        self.has_raised = False
        self._watcher = threading.Thread(target=self._watch, name="modcache watchdog", daemon=True)
        self._watcher.start()

    def check(self) -> None:
        """For the watched thread, at a point where an exception does no harm."""
        if self._is_late():
            self.has_raised = True
            raise self._error

    def stop(self) -> None:
        self._ended.set()
        self._watcher.join()

    def _is_late(self) -> bool:
        # Time for which a busy machine has kept the process waiting does not count.
        is_late = time.monotonic() - self._start > self._seconds
        return is_late and time.process_time() - self._start_of_cpu > self._seconds

    def _watch(self) -> None:
        if not self._ended.wait(min(SECONDS_BEFORE_A_WAIT_IS_LOGGED, self._seconds)):
            logger.warning("still tracing %s, for %.0f s at most", self._subject, self._seconds)
        while not self._ended.wait(_POLL_SECONDS):
            if self._is_late() and self._can_be_interrupted():
                self.has_raised = True
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(self._error))

    def _can_be_interrupted(self) -> bool:
        frame = sys._current_frames().get(self._thread)
        if frame is None or not str(frame.f_globals.get("__name__")).startswith(self._packages):
            return False
        names = [one.f_globals.get("__name__") for one, _ in traceback.walk_stack(frame)]
        ours = next((n for n, name in enumerate(names) if str(name).startswith("torch_modcache.planning")), None)
        return "importlib._bootstrap" not in names[:ours]  # or a module would be left half made


@contextmanager
def time_limited(seconds: float, subject: str) -> Iterator[None]:
    """Raises TraceTooSlow from the next operator, or from inside sympy, which keeps no state that this could spoil."""
    watchdog = Watchdog(seconds, subject, _TimeIsUp, ("sympy.",))
    try:
        with checked_at_safe_points(watchdog.check):
            yield
    except (_TimeIsUp, Exception):
        if not watchdog.has_raised:
            raise
    finally:
        watchdog.stop()
    if watchdog.has_raised:  # also if a forward has swallowed the error
        raise TraceTooSlow(f"tracing took over {seconds:.3g} s")
