"""Puts back what the calls of `warmup` and `explain` change: weights, gradients, optimizers and Python state.

Guards learn what to watch from a call that has run. Here nothing has run yet, so the walk takes in all that the call's
objects hold, and the globals that the program's own code names.
"""

import functools
import logging
import math
import random
import sys
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy
import torch

from torch_modcache import internals
from torch_modcache.errors import ModcacheWarning
from torch_modcache.guards.code import is_library, is_the_programs, with_nested
from torch_modcache.guards.guards import MISSING, refill, same
from torch_modcache.guards.structure import PLAIN, instance_dict, native_base, slot_names
from torch_modcache.wrapper.saved_tensors import SavedTensors

MOST_BYTES_FOR_INFERENCE = 2**28
# Other objects of the standard library, such as queues and threads, break if their attributes are turned back.
_DATA_MODULES = ("builtins", "types", "collections", "argparse")


class _Part(NamedTuple):
    """One container, cell or slot, and what it held."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], Any]
    items: list[Any]

    def has_changed(self) -> bool:
        items = self.read()
        return len(items) != len(self.items) or not all(map(same, items, self.items))


class _PythonState:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.has_optimizer = False
        self._parts: list[_Part] = []
        self._generators: list[Callable[[], Any]] = []  # each puts one back
        self._pending, seen = list(roots), {}
        while self._pending:
            value = self._pending.pop()
            if type(value) not in PLAIN and id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)

    def has_changed(self) -> bool:
        return any(part.has_changed() for part in self._parts)

    def restore(self) -> None:
        for part in filter(_Part.has_changed, self._parts):
            part.write(part.items)

    def restore_generators(self) -> None:
        for restore in self._generators:
            restore()

    def _save(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], Any]) -> None:
        self._parts.append(part := _Part(read, write, read()))
        self._pending += part.items

    def _save_attribute(self, owner: Any, name: str, read: Callable[[], Any]) -> None:
        def write(items: list[Any]) -> None:
            kind: Any = type if isinstance(owner, type) else object
            if items[0] is MISSING:
                kind.__delattr__(owner, name)
            else:
                kind.__setattr__(owner, name, items[0])

        self._save(lambda: [read()], write)

    def _visit(self, value: Any) -> None:
        kind: Any = type(value)
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            self._pending.append(value.grad if value.is_leaf else None)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is types.MethodType:
            self._pending += [value.__func__, value.__self__]
        elif kind is functools.partial:
            self._pending += [value.func, value.args, value.keywords]
        elif kind in (staticmethod, classmethod, property):
            self._pending.append(value.fget if kind is property else value.__func__)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif restore := _generator_restorer(value):
            self._generators.append(restore)
        elif not issubclass(kind, types.ModuleType | logging.Logger):
            self.has_optimizer |= issubclass(kind, torch.optim.Optimizer)
            self._visit_contents(value)
            self._visit_attributes(value)

    def _visit_contents(self, value: Any) -> None:
        kind: Any = type(value)
        if issubclass(kind, dict):
            self._save(functools.partial(_entries, value), functools.partial(_set_entries, value))
        elif issubclass(kind, list | set | deque):
            self._save(functools.partial(list, value), functools.partial(refill, value))
        elif issubclass(kind, tuple | frozenset):
            self._pending += value
        elif kind is numpy.ndarray and value.nbytes <= MOST_BYTES_FOR_INFERENCE:
            if value.dtype.hasobject:
                self._pending += list(value.flat)
            elif value.flags.writeable:
                self._save(lambda: [value.tobytes()], functools.partial(_set_bytes, value))

    def _visit_attributes(self, value: Any) -> None:
        kind: Any = type(value)
        package = str(kind.__module__).partition(".")[0]
        if package == "torch_modcache" and not issubclass(kind, torch.nn.Module):
            self._pending.append((instance_dict(value) or {}).get("__wrapped__"))
        elif package not in sys.stdlib_module_names or package in _DATA_MODULES or not is_library(package):
            is_lazy = issubclass(kind, torch.nn.modules.lazy.LazyModuleMixin) and value.has_uninitialized_params()
            self._pending += [kind, None if is_lazy else instance_dict(value)]  # a lazy module changes its class
            for name in slot_names(kind):
                if not name.startswith("_modcache"):
                    self._save_attribute(value, name, functools.partial(_slot, value, name))

    def _visit_class(self, kind: type) -> None:
        self._pending += kind.__bases__
        if is_the_programs(kind.__module__):
            for name in list(vars(kind)):
                self._save_attribute(kind, name, functools.partial(vars(kind).get, name, MISSING))

    def _visit_function(self, function: types.FunctionType) -> None:
        self._pending.append(vars(function).get("__wrapped__"))
        if not is_the_programs(function.__globals__.get("__name__")):
            return  # the globals of an installed package would lead to all of it
        self._pending += [function.__defaults__, function.__kwdefaults__, vars(function)]
        for cell in function.__closure__ or ():
            self._save_attribute(cell, "cell_contents", functools.partial(_slot, cell, "cell_contents"))
        names = sorted({name for code in with_nested(function.__code__) for name in code.co_names})
        named = [function.__globals__.get(name) for name in names]
        modules = [vars(one) for one in named if issubclass(type(one), types.ModuleType)]
        for space in [function.__globals__, *(one for one in modules if is_the_programs(one.get("__name__")))]:
            self._save(functools.partial(_variables, space, names), functools.partial(_set_variables, space, names))


class SavedState:
    def __init__(self, roots: list[Any], may_train: bool) -> None:
        """A second copy of a large model may not fit in memory, so that is only made for a call that can train it."""
        self._roots = roots
        self._python = _PythonState([*roots, *_shared_generators()])
        most_bytes = math.inf if may_train or self._python.has_optimizer else MOST_BYTES_FOR_INFERENCE
        self._tensors = SavedTensors(self._python.tensors, most_bytes)
        self._after_first_call: _PythonState | None = None
        self._only_sets_up = True

    def note_call(self) -> None:
        """Right after each call."""
        if self._after_first_call is None:
            self._after_first_call = _PythonState(self._roots) if self._python.has_changed() else self._python
        self._only_sets_up = self._only_sets_up and not (
            self._tensors.look_changed() or self._after_first_call.has_changed()
        )

    def restore(self, keeps_setup: bool) -> None:
        """`keeps_setup`: if only the first call has changed anything, and only Python state, that stays."""
        if self._tensors.have_lost_values():
            message = "the call changes a tensor that is too large to keep a copy of, so that change stays"
            warnings.warn(message, ModcacheWarning, stacklevel=6)
        has_changed_tensors = self._tensors.restore()
        self._python.restore_generators()
        # All or nothing, because a flag that says "done" belongs with what was done.
        if has_changed_tensors or not (keeps_setup and self._only_sets_up and self._after_first_call):
            self._python.restore()


def _shared_generators() -> list[Any]:
    functions: list[Any] = [random.random]
    if "numpy.random" in sys.modules:
        functions.append(numpy.random.rand)
    return [function.__self__ for function in functions]


def _generator_restorer(value: Any) -> Callable[[], Any] | None:
    kind = type(value)
    if kind is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if kind is torch.Generator or (kind.__name__ == "RandomState" and is_library(kind.__module__)):
        return functools.partial(value.set_state, value.get_state())
    if kind.__name__ == "Generator" and is_library(kind.__module__) and hasattr(kind, "bit_generator"):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _entries(table: dict[Any, Any]) -> list[Any]:
    """Keys and values in turn. The slot through which calls are diverted is ours, and other threads use it too."""
    pairs = list(dict.items(table))
    return [item for pair in pairs if pair[0] is not internals.CALL_OVERRIDE for item in pair]


def _set_entries(table: dict[Any, Any], items: list[Any]) -> None:
    """The table is never empty on the way, since it may hold the attributes of a model that is in use."""
    wanted = dict(zip(items[::2], items[1::2], strict=True))
    base: Any = native_base(type(table))
    for key in dict.keys(table) - wanted.keys() - {internals.CALL_OVERRIDE}:
        base.__delitem__(table, key)
    for key, value in wanted.items():
        base.__setitem__(table, key, value)
    if not all(map(same, _entries(table), items)):  # the order has changed
        for key, value in wanted.items():
            base.__delitem__(table, key)
            base.__setitem__(table, key, value)


def _set_bytes(array: numpy.ndarray, items: list[bytes]) -> None:
    array[...] = numpy.frombuffer(items[0], array.dtype).reshape(array.shape)


def _slot(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # a cell raises the second
        return MISSING


def _variables(space: dict[str, Any], names: list[str]) -> list[Any]:
    return [space.get(name, MISSING) for name in names]


def _set_variables(space: dict[str, Any], names: list[str], values: list[Any]) -> None:
    for name, value in zip(names, values, strict=True):
        if value is not MISSING:
            space[name] = value
        elif not isinstance(space.get(name), types.ModuleType):  # a lazy import stays
            space.pop(name, None)
