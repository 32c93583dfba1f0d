"""Notes which Python code a call runs, through the profiling hook. Debuggers and coverage use the other hook."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch_modcache import internals
from torch_modcache.guards.settings import Questions, may_be_a_question
from torch_modcache.packages import Packages

# What happens below these is not the model's doing.
_IMPORTING = (
    "importlib._bootstrap",
    "importlib._bootstrap_external",
    "_frozen_importlib",
    "_frozen_importlib_external",
)
MACHINERY = (*_IMPORTING, "sympy", *internals.FAKE_TENSOR_PACKAGES)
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

    # A custom operator's body runs on every call of a plan too, so it needs no guard.
    _skipped = Packages(*MACHINERY, *internals.OPERATOR_PACKAGES)
    _watches_a_trace = False

    def __init__(self) -> None:
        self.ran: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # by id, since hashing code is slow
        self.environment: set[str] = set()
        self.computed_names: set[str] = set()  # those that `getattr` and `hasattr` were given
        self.asks_tensors = False  # whether those two were asked about a tensor's own attributes
        self.memoized: set[str] = set()  # the calls that `functools.lru_cache` has answered from its store
        self.questions = Questions(self._watches_a_trace)
        self._possible_questions: set[int] = set()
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
        elif event == "c_call":
            self.questions.note_c_call(argument, frame)
        elif event == "call":
            if id(frame.f_code) not in self.ran:
                self._note_new_code(frame)
            if id(frame.f_code) in self._possible_questions:
                self.questions.note_call(frame)

    def _note_new_code(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code is _ENVIRONMENT_READ:
            self.environment.add(frame.f_locals["key"])
        elif module in self._skipped:
            self._skipping = frame
        else:
            self.ran[id(code)] = (code, frame.f_globals)
            if may_be_a_question(code, module):
                self._possible_questions.add(id(code))
