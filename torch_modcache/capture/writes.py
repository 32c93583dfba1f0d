"""Tells the changes that a traced forward has made to Python state from those that other threads made meanwhile.

Python reports neither kind, so this goes by what the code that ran is able to change.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.guards.code import instructions, is_library, operands, strings_in
from torch_modcache.guards.guards import Change
from torch_modcache.guards.structure import PLAIN, instance_dict
from torch_modcache.plan.expressions import SYMBOLIC

_NAMED_STORES = tuple(f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF"))
_ITEM_STORES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_CHANGE_THEIR_OWNER = frozenset(
    """
    __delitem__ __setitem__ add append appendleft clear difference_update discard extend extendleft fill insert
    intersection_update move_to_end pop popitem popleft put remove reverse rotate setdefault sort update
    """.split()  # noqa: SIM905
)
_CHANGE_AN_ARGUMENT = frozenset({"__delitem__", "__setitem__", "copyto", "heappop", "heappush", "insort", "setitem"})
_CHANGE_AN_ATTRIBUTE = frozenset({"setattr", "delattr", "__setattr__", "__delattr__"})


class _Run(NamedTuple):
    """One call of a function that can change an object which it chooses at run time."""

    code: CodeType
    variables: dict[str, Any]
    namespace: dict[str, Any]

    def may_change(self, change: Change) -> bool:
        code, variables = self.code, list(self.variables.values())
        # Library code, such as nn.Module's __setattr__, is handed the name that it changes.
        is_named = any(type(value) is str and value == change.key for value in variables)
        if is_library(self.namespace.get("__name__")) and isinstance(change.key, str) and not is_named:
            return False
        names = {*code.co_names, *strings_in(code.co_consts)}
        targets = (self.variables.get(name, self) for name in _targets_of_stores(code))
        stores_items = not all(type(target) in PLAIN or issubclass(type(target), torch.Tensor) for target in targets)
        opens_dicts = bool(names & {"__setattr__", "__delattr__"} or (stores_items and names & {"__dict__", "vars"}))
        for value in _reachable([*variables, *(self.namespace[name] for name in names & self.namespace.keys())], names):
            # `setattr` on a module shows as a run of the module's own method.
            is_set = bool(names & _CHANGE_AN_ATTRIBUTE) and not issubclass(type(value), torch.nn.Module)
            if value is change.holder and (stores_items or is_set):
                return True
            if instance_dict(value) is change.holder and (opens_dicts or is_set):
                return True
        return False


class Writes:
    def __init__(self) -> None:
        self._had_company = _has_company()
        self._code: dict[int, CodeType] = {}
        self._changing: set[int] = set()
        self._runs: list[_Run] = []
        self._changed: dict[int, Any] = {}

    def note_return(self, frame: FrameType) -> None:
        code = frame.f_code
        if id(code) not in self._code:
            module = str(frame.f_globals.get("__name__"))
            if module.startswith("torch_modcache") and is_library(module):
                return
            self._code[id(code)] = code
            if _targets_of_stores(code) or not _CHANGE_AN_ATTRIBUTE.isdisjoint(code.co_names):
                self._changing.add(id(code))
        if id(code) in self._changing:
            self._runs.append(_Run(code, dict(frame.f_locals), frame.f_globals))

    def note_c_call(self, function: Any) -> None:
        if function.__name__ in _CHANGE_THEIR_OWNER:
            self._changed[id(function.__self__)] = function.__self__

    def explain(self, change: Change) -> bool:
        """Whether forward may have made the change."""
        if not (self._had_company or _has_company()) or change.holder is None or _is_traced(change.value):
            return True
        if id(change.holder) in self._changed or (change.is_assignable and change.key in self._assigned_names):
            return True
        return any(run.may_change(change) for run in self._runs)

    @cached_property
    def _assigned_names(self) -> set[str]:
        return {name for code in self._code.values() for name in operands(code, *_NAMED_STORES)}


def _has_company() -> bool:
    """Whether the process has another thread of the user's."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(not thread.name.startswith("modcache ") for thread in others)


@lru_cache(maxsize=4096)
def _targets_of_stores(code: CodeType) -> frozenset[str]:
    """The variable that each `a[i] = ...` or `a.b += ...` starts with, or "" where that is unknown."""
    targets = {""} if not _CHANGE_AN_ARGUMENT.isdisjoint(code.co_names) else set()
    variables: dict[Any, str] = {}  # by where they stand in the source
    for op in instructions(code):
        start = op.positions and op.positions.col_offset is not None and (op.positions.lineno, op.positions.col_offset)
        if start and op.opname.startswith("LOAD_FAST"):
            # From Python 3.13 on, one instruction can load two variables. It stands where the first does.
            variables[start] = op.argval if isinstance(op.argval, str) else op.argval[0]
        elif op.opname in _ITEM_STORES or (op.opname == "BINARY_OP" and op.argrepr.endswith("=")):
            targets.add(variables.get(start, ""))
    return frozenset(targets)


def _is_traced(value: Any) -> bool:
    return isinstance(value, (internals.FakeTensor, *SYMBOLIC))


def _reachable(start: Iterable[Any], names: set[str]) -> Iterator[Any]:
    """What the items of containers, and the attributes with these names, lead to."""
    pending, seen = list(start), set()
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in PLAIN or id(value) in seen or issubclass(kind, torch.Tensor):
            continue
        seen.add(id(value))
        yield value
        if issubclass(kind, list | tuple | set | deque):
            pending += value
        elif issubclass(kind, dict) and internals.PARAMETERS not in value:
            pending += dict.values(value)
        if issubclass(kind, ModuleType) and is_library(value.__name__):
            continue
        tables = [instance_dict(value) or {}, *map(vars, (value if issubclass(kind, type) else kind).__mro__)]
        pending += [table[name] for table in tables for name in names if name in table]
        if issubclass(kind, torch.nn.Module):
            children = tables[0].get(internals.CHILDREN, {})
            is_container = hasattr(kind, "__iter__")
            pending += [child for name, child in children.items() if is_container or name in names]
