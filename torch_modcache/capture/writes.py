"""Tells the changes that a traced forward has made to Python state from those that other threads made meanwhile.

Python reports neither kind, so this goes by what the code that ran is able to change.
"""

import dis
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.capture.code import is_library, operands, strings_in
from torch_modcache.capture.guards import Change
from torch_modcache.capture.structure import PLAIN, instance_dict
from torch_modcache.plan.expressions import SYMBOLIC

_NAMED_STORES = tuple(f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF"))
_ITEM_STORES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_CHANGE_A_CONTAINER = frozenset(
    """
    __delitem__ __setitem__ add append appendleft clear difference_update discard extend extendleft fill heappop
    heappush insert insort move_to_end pop popitem popleft remove reverse rotate setdefault setitem sort update
    """.split()  # noqa: SIM905
)
_CHANGE_AN_ATTRIBUTE = frozenset({"setattr", "delattr", "__setattr__", "__delattr__"})


class _Run(NamedTuple):
    """One call of a function that can change an object which it chooses at run time."""

    code: CodeType
    variables: list[Any]
    namespace: dict[str, Any]


class Writes:
    def __init__(self) -> None:
        self._had_company = _has_company()
        self._code: dict[int, CodeType] = {}
        self._changing: set[int] = set()
        self._runs: list[_Run] = []

    def note(self, frame: FrameType) -> None:
        """Takes a frame that is about to return."""
        code = frame.f_code
        if id(code) not in self._code:
            self._code[id(code)] = code
            module = str(frame.f_globals.get("__name__"))
            is_ours = module.startswith("torch_modcache") and is_library(module)
            if not is_ours and (_changes_containers(code) or _changes_attributes(code)):
                self._changing.add(id(code))
        if id(code) in self._changing:
            self._runs.append(_Run(code, list(frame.f_locals.values()), frame.f_globals))

    def explain(self, change: Change) -> bool:
        """Whether forward may have made the change."""
        if not (self._had_company or _has_company()) or change.holder is None or _is_traced(change.value):
            return True
        return change.name in self._stored_names or id(change.holder) in self._within_reach

    @cached_property
    def _stored_names(self) -> set[str]:
        return {name for code in self._code.values() for name in operands(code, *_NAMED_STORES)}

    @cached_property
    def _within_reach(self) -> set[int]:
        """The ids of the containers, and of the dicts of attributes, that some run could have changed."""
        found: set[int] = set()
        for run in self._runs:
            names = {*run.code.co_names, *strings_in(run.code.co_consts)}
            start = [*run.variables, *(run.namespace[name] for name in names & run.namespace.keys())]
            changes_containers = _changes_containers(run.code)
            opens_attributes = changes_containers and not names.isdisjoint(("__dict__", "vars"))
            for value in _reachable(start, names):
                if changes_containers:
                    found.add(id(value))
                if opens_attributes or _changes_attributes(run.code):
                    found |= {id(instance_dict(value))} if isinstance(instance_dict(value), dict) else {id(value)}
        return found


def _has_company() -> bool:
    """Whether the process has another thread of the user's."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(not thread.name.startswith("modcache ") for thread in others)


@lru_cache(maxsize=4096)
def _changes_containers(code: CodeType) -> bool:
    return not _CHANGE_A_CONTAINER.isdisjoint(code.co_names) or any(
        op.opname in _ITEM_STORES or (op.opname == "BINARY_OP" and op.argrepr.endswith("="))
        for op in dis.get_instructions(code)
    )


def _changes_attributes(code: CodeType) -> bool:
    return not _CHANGE_AN_ATTRIBUTE.isdisjoint(code.co_names)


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
