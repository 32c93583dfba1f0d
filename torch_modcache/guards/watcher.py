"""Notes which Python code a call runs, through the profiling hook. Debuggers and coverage use the other hook."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

# What happens below these is not the model's doing.
MACHINERY = ("importlib._bootstrap", "_frozen_importlib", "sympy", "torch.fx.experimental", "torch._subclasses")
# A custom operator's body runs on every call of a plan too, so it needs no guard.
_OPERATOR_BODIES = ("torch._ops", "torch._library")
_ENVIRONMENT_READ = type(os.environ).__getitem__.__code__


class _State(threading.local):
    watching = False
    tracing: "Watcher | None" = None  # the watcher, if what it watches is a trace


# A wrapped module inside a model that is being watched must run as the plain one.
state = _State()


@contextmanager
def running_plainly() -> Iterator[None]:
    outer, state.watching = state.watching, True
    try:
        yield
    finally:
        state.watching = outer


class Watcher:
    """Watches the eager call."""

    _skipped: tuple[str, ...] = MACHINERY + _OPERATOR_BODIES
    _watches_a_trace = False

    def __init__(self) -> None:
        self.ran: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # by id, since hashing code is slow
        self.environment: set[str] = set()
        self.computed_names: set[str] = set()  # those that `getattr` and `hasattr` were given
        self._skipping: FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        state.watching, state.tracing = True, self if self._watches_a_trace else None
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # cProfile hooks in from C
                previous.enable()
            state.watching, state.tracing = False, None
            self._skipping = None

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._skipping is not None:
            if frame is self._skipping and event == "return":
                self._skipping = None
        elif event == "call":
            code = frame.f_code
            if id(code) in self.ran:
                return
            if code is _ENVIRONMENT_READ:
                self.environment.add(frame.f_locals["key"])
            elif str(frame.f_globals.get("__name__")).startswith(self._skipped):
                self._skipping = frame
            else:
                self.ran[id(code)] = (code, frame.f_globals)
