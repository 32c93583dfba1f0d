"""Finds the line of the user's code that is behind a failed trace."""

import dis
import inspect
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch_modcache.guards.code import is_library
from torch_modcache.guards.watcher import Watcher


class Location(NamedTuple):
    """It can be cached, since it holds for every copy of the code, whatever stands above it in its file."""

    function: str
    lines_down: int

    @classmethod
    def at(cls, code: CodeType, line: int) -> "Location":
        return cls(code.co_qualname, line - code.co_firstlineno)

    def shown(self, ran: Watcher) -> str | None:
        code = next((code for code, _ in ran.ran.values() if code.co_qualname == self.function), None)
        return code and f"{code.co_filename}:{code.co_firstlineno + self.lines_down}"


def location_of(error: BaseException, forward: Any, ran: Watcher) -> Location | None:
    """The innermost line of the user's that the error passed through, or else where forward begins."""
    for cause in _causes(error):
        for frame, line in reversed(list(traceback.walk_tb(cause.__traceback__))):
            if id(frame.f_code) in ran.ran and not is_library(frame.f_globals.get("__name__")):
                return Location.at(frame.f_code, line)
    if (name := getattr(error, "state_name", None)) and (location := where_named(name, ran)):
        return location
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code and Location(code.co_qualname, 0)


def where_named(name: str, ran: Watcher) -> Location | None:
    """The first line that assigns to the variable or attribute, or else the last that mentions it."""
    mention = None
    for code, namespace in ran.ran.values():
        if name in (*code.co_names, *code.co_freevars) and not is_library(namespace.get("__name__")):
            for op in dis.get_instructions(code):
                if op.argval == name and op.positions and op.positions.lineno:
                    mention = Location.at(code, op.positions.lineno)
                    if op.opname.startswith("STORE"):
                        return mention
    return mention


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
