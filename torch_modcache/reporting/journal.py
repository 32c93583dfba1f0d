"""What a wrapper has done: counts, events, and the warnings that go with them."""

import enum
import logging
import sys
import time
import warnings
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_modcache.concurrency import new_lock
from torch_modcache.errors import ModcacheWarning

MOST_EVENTS = 200
_MOST_WARNINGS = 100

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


@dataclass(frozen=True)
class Event:
    kind: str  # the value of an EventKind
    reason: str
    subgraph: str | None
    time: float  # of the latest occurrence, in seconds since the epoch
    count: int = 1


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
        self._events: OrderedDict[Hashable, Event] = OrderedDict()
        self._warned: set[Hashable] = set()

    def count(self, answer: Answer) -> Any:
        """Returns the answer's result."""
        if answer.ran_code:
            self.compiled_calls += 1
        else:
            self.eager_calls += 1
        return answer.result

    def events(self) -> list[Event]:
        with self._lock:
            return list(self._events.values())

    def note(self, kind: EventKind, reason: str, subgraph: str | None = None) -> None:
        """A repeat only raises the count, so that it cannot push other events out."""
        key = (kind, reason, subgraph)
        with self._lock:
            earlier = self._events.pop(key, None)
            self._events[key] = Event(kind.value, reason, subgraph, time.time(), earlier.count + 1 if earlier else 1)
            if len(self._events) > MOST_EVENTS:
                self._events.popitem(last=False)
        if not earlier and kind is not EventKind.MOVE:
            logger.info("%s%s: %s", kind, f" of {subgraph}" if subgraph else "", reason)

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
            warnings.warn(message, ModcacheWarning, stacklevel=_depth_of_user())

    def cache_problem(self, message: str) -> None:
        self.note(EventKind.CACHE, message)
        self.warn_once("cache", message)


def _depth_of_user() -> int:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch_modcache.", "torch.")):
        frame, depth = frame.f_back, depth + 1
    return depth
