"""What a wrapper has done: counts, events, and the warnings that go with them."""

import contextlib
import enum
import logging
import sys
import time
import warnings
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NamedTuple

from torch_modcache import huggingface
from torch_modcache.errors import ModcacheWarning
from torch_modcache.packages import Packages
from torch_modcache.process.concurrency import new_lock
from torch_modcache.reporting.advice import advice_for
from torch_modcache.reporting.work import Work

MOST_EVENTS = 200
SECONDS_BEFORE_A_WAIT_IS_LOGGED = 3.0
_MOST_WARNINGS = 100
_NOT_THE_USERS = Packages("torch_modcache", "torch", "contextlib", *huggingface.CALLERS_OF_MODELS)

logger = logging.getLogger("torch_modcache")


class EventKind(enum.StrEnum):
    MISS = enum.auto()
    EAGER = enum.auto()
    REBUILT = enum.auto()
    BUILD = enum.auto()
    MOVE = enum.auto()
    CACHE = enum.auto()


class Answer(NamedTuple):
    result: Any
    ran_code: bool  # whether compiled code had a part in it
    work: Work | None = None  # None: it was eager, and a call around it must count its arithmetic


@dataclass(frozen=True)
class Event:
    kind: str  # the value of an EventKind
    reason: str
    subgraph: str | None
    time: float  # of the latest occurrence, in seconds since the epoch
    count: int = 1
    location: str | None = None  # the file and line of the user's call that first led to it
    advice: str | None = None

    def with_advice(self) -> str:
        called = f" (called at {self.location})" if self.location else ""
        return f"{self.reason}{called}. {self.advice or ''}".strip()


@dataclass(frozen=True)
class Move:
    subgraphs: list[str]
    source: str
    destination: str
    cause: str
    time: float


class Journal:
    def __init__(self, warns: bool = True) -> None:
        self._warns, self._lock = warns, new_lock()
        self.moves: deque[Move] = deque(maxlen=MOST_EVENTS)
        self.traces = self.compiles = self.compiled_calls = self.eager_calls = 0
        self.trace_seconds = 0.0
        self.has_warned_of_eager = False
        self._events: OrderedDict[Hashable, Event] = OrderedDict()
        self._warned: set[Hashable] = set()

    def count(self, answer: Answer) -> Any:
        """Returns the answer's result."""
        if answer.ran_code:
            self.compiled_calls += 1
        else:
            self.eager_calls += 1
        return answer.result

    @contextlib.contextmanager
    def timing_a_trace(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.trace_seconds += time.perf_counter() - start

    def events(self) -> list[Event]:
        with self._lock:
            return list(self._events.values())

    def note(self, kind: EventKind, reason: str, subgraph: str | None = None) -> None:
        """A repeat only raises the count, so that it cannot push other events out."""
        key = (kind, reason, subgraph)
        with self._lock:
            earlier = self._events.pop(key, None)
            if earlier:
                event = replace(earlier, time=time.time(), count=earlier.count + 1)
            else:
                advice = (
                    advice_for(reason) if kind is EventKind.EAGER or (kind is EventKind.MISS and not subgraph) else None
                )
                event = Event(kind.value, reason, subgraph, time.time(), 1, _location_of_user(), advice)
            self._events[key] = event
            if len(self._events) > MOST_EVENTS:
                self._events.popitem(last=False)
        if not earlier and kind is not EventKind.MOVE:
            logger.info("%s%s: %s", kind, f" of {subgraph}" if subgraph else "", event.with_advice())

    def moved(self, subgraphs: list[str], source: str, destination: str, cause: str) -> None:
        reason = f"{source} to {destination}: {cause}"
        logger.warning(
            "%s from %s", f"{subgraphs[0]} moves" if len(subgraphs) == 1 else f"{len(subgraphs)} subgraphs move", reason
        )
        self.moves.append(Move(subgraphs, source, destination, cause, time.time()))
        for name in subgraphs:
            self.note(EventKind.MOVE, reason, name)

    def warn_once(self, topic: Hashable, message: str) -> None:
        if self._warns and topic not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(topic)
            warnings.warn(message, ModcacheWarning, stacklevel=_frame_of_user()[1])

    def warn_eager(self, consequence: str, reason: str) -> None:
        self.has_warned_of_eager = True
        if reason not in self._warned:
            self.warn_once(reason, f"{consequence}: {reason}. {advice_for(reason) or ''}".strip())

    def cache_problem(self, message: str) -> None:
        self.note(EventKind.CACHE, message)
        self.warn_once("cache", message)


def _frame_of_user() -> tuple[FrameType, int]:
    """With its depth, as seen from the function that asks."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__") in _NOT_THE_USERS:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def _location_of_user() -> str | None:
    frame, _ = _frame_of_user()
    module = frame.f_globals.get("__name__")
    is_own_thread = module == "threading" or module in _NOT_THE_USERS
    return None if is_own_thread else f"{frame.f_code.co_filename}:{frame.f_lineno}"
