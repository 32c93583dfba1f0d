"""Finds the modules in which a built-in class can be swapped for a stand-in without any of their code noticing."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch_modcache.guards.code import instructions, is_library, with_nested
from torch_modcache.guards.watcher import Watcher

# What may stand between the class and the call in `isinstance(x, (int, torch.Size))` or `isinstance(x, int | float)`.
_LISTING_CLASSES = ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE", "BINARY_OP", "PRECALL", "EXTENDED_ARG")


def spaces_that_only_call(watched: Watcher, name: str) -> Iterator[dict[str, Any]]:
    """The globals of the watched code that calls the class, where nothing else is done with it but `isinstance`.

    Code that did not run counts too, since another thread may run it meanwhile.
    """
    ran = [(code, space) for code, space in watched.ran.values() if name in code.co_names and name not in space]
    for space in {id(space): space for code, space in ran if "call" in _uses(code, name)}.values():
        if is_library(space.get("__name__")):
            continue
        codes = [*(code for code, other in ran if other is space), *_code_in(space)]
        if not any("other" in _uses(code, name) for outer in codes for code in with_nested(outer)):
            yield space


def _code_in(space: dict[str, Any]) -> Iterator[CodeType]:
    pending, seen = list(space.values()), set()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind is FunctionType and value.__globals__ is space:
            yield value.__code__
        if issubclass(kind, type) and vars(value).get("__module__") == space.get("__name__"):
            pending += vars(value).values()
        elif kind is property:
            pending += [value.fget, value.fset, value.fdel]
        elif callable(value) or kind is classmethod:
            pending.append(value.__func__ if kind in (classmethod, staticmethod) else _wrapped_by(value))


def _wrapped_by(function: Any) -> Any:
    return inspect.getattr_static(function, "__wrapped__", None)


@lru_cache(maxsize=4096)
def _uses(code: CodeType, name: str) -> frozenset[str]:
    if name not in code.co_names:
        return frozenset()
    ops = [op for op in instructions(code) if op.opname != "PUSH_NULL"]
    loads = [n for n, op in enumerate(ops) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME") and op.argval == name]
    return frozenset(_use(ops, position) for position in loads)


def _use(ops: list[dis.Instruction], position: int) -> str:
    # The lowest bit of the argument says that a call follows.
    if ops[position].opname == "LOAD_GLOBAL" and (ops[position].arg or 0) & 1:
        return "other" if ops[position + 1].opname in ("LOAD_ATTR", "LOAD_METHOD") else "call"
    after = next(op for op in ops[position + 1 :] if op.opname not in _LISTING_CLASSES)
    start = _start_of(after)
    is_test = after.opname == "CALL" and any(op.argval == "isinstance" and _start_of(op) == start for op in ops)
    return "test" if is_test and start else "other"


def _start_of(op: dis.Instruction) -> tuple[Any, Any] | None:
    """In the source. A call starts where the name of its function does."""
    return (
        None if not op.positions or op.positions.col_offset is None else (op.positions.lineno, op.positions.col_offset)
    )
