"""Walks everything that a forward can read: the model, and the globals, closures and classes behind its code.

One walk gives three things: a digest that is the same in every process, the tensors by path, and the guards.
"""

import contextvars
import datetime
import decimal
import enum
import functools
import io
import json
import logging
import operator
import os
import pathlib
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy
import torch

from torch_modcache import huggingface, internals
from torch_modcache.digests import digest
from torch_modcache.errors import CaptureError
from torch_modcache.guards.code import code_digest, is_library, is_the_programs, with_nested
from torch_modcache.guards.guards import MISSING, STAND_INS, Cell, Guards, Probe, WatchedDict
from torch_modcache.guards.holders import GETTERS, held_by
from torch_modcache.guards.memoized import KeptResults, Memoized, can_change, has_changed_tensors, tensors_kept_by
from torch_modcache.guards.native_objects import hides_state, is_native_enum, shares_memory
from torch_modcache.guards.reads import Reads
from torch_modcache.guards.settings import asker_of, has_hidden_inputs, is_answer
from torch_modcache.guards.structure import PLAIN, describe, instance_dict, slot_names
from torch_modcache.guards.weight_hooks import DerivedWeight, derived_weights

MAX_VALUES = 200_000
MAX_ARRAY_BYTES = 2**20

_SHOWN_BY_REPR = (
    *(int, float, str, bytes, numpy.number, numpy.bool_, numpy.datetime64, numpy.dtype, re.Pattern, pathlib.PurePath),
    *(enum.Enum, decimal.Decimal, datetime.date, datetime.timedelta, torch.finfo, torch.iinfo),
)
_OFTEN_PATCHED = (torch, torch.nn.functional, torch.Tensor)
_OWN_SLOTS = "_modcache_"  # how those of wrappers start, and those of the modules that stand for functions
_REPLACED_FORWARD = "_modcache_forward"  # the slot in which a wrapper keeps a forward that was set on it
_AUTOCAST_QUESTIONS = (  # which Dynamo's guards ask too
    *("get_autocast_dtype", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype", "is_autocast_available"),
)
_MODULE_MEMBERS = (internals.PARAMETERS, internals.BUFFERS, internals.CHILDREN)
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
# Python calls these without the code naming them.
_IMPLICIT_METHODS = frozenset(
    f"__{prefix}{name}__"
    for prefix, names in {
        "": "new init post_init call getattr getattribute setattr delattr get set getitem setitem missing contains len "
        "iter next reversed bool int float index hash eq ne lt le gt ge neg abs invert enter exit str repr "
        "add sub mul matmul truediv floordiv mod pow and or xor",
        "r": "add sub mul matmul truediv floordiv mod pow and or xor",
        "i": "add sub mul truediv",
    }.items()
    for name in names.split()
)


class Snapshot:
    def __init__(self, model: torch.nn.Module, arguments: Sequence[Any], reads: Reads) -> None:
        self.reads = reads
        self.values: list[tuple[str, str]] = []  # path and description. Holds secrets, so only digests leave it.
        self.tensors: dict[str, torch.Tensor] = {}
        self.opaque: list[Any] = []  # objects with no contents to compare, only an identity
        self.library_callables: list[Any] = []  # outside the digest, since lazy imports add to them
        self.seen: dict[int, tuple[str, Any]] = {}
        self.reached_code: set[int] = set()
        self.unwatchable: list[str] = []  # each completes "forward ..."
        self.missed_by_dynamo: list[str] = []  # the paths of state that these guards watch, and Dynamo's do not
        self.derived_weights: list[DerivedWeight] = []
        self.getter_names: set[str] = set()  # what the attrgetters and methodcallers that it has met read
        # A set's order is part of what a loop over it does, but differs between processes, so no digest has it.
        self.set_orders: list[list[str]] = []
        self.guards = Guards()
        self._names = (frozenset(reads.attributes) | _IMPLICIT_METHODS) - {internals.CALL_OVERRIDE}
        self._unread_marks = () if reads.any_name else tuple(internals.COMPILE_MARKS - self._names)
        self._model = model
        self._globals: dict[int, tuple[str, dict[str, Any], set[str]]] = {}
        self._registries: list[Callable[[], None]] = []  # visits that must know all the classes that the walk meets
        self._unnamed_depth = 0
        try:
            self._walk(arguments)
        except RecursionError:
            raise CaptureError("the Python state that forward can read is nested too deep") from None
        self.guards.seal([tensor for tensor in self.tensors.values() if _has_strides(tensor)])
        self.digest = digest("\n".join(map("=".join, self.values)))

    def identities(self) -> set[int]:
        return {*self.seen, *map(id, self.library_callables)}

    def value_digests(self) -> dict[str, str]:
        """For telling later which value differs."""
        return {path: digest(text)[:8] for path, text in self.values}

    def _walk(self, arguments: Sequence[Any]) -> None:
        self._visit("model", self._model)
        for library in _OFTEN_PATCHED:
            self._visit(library.__name__, library)
        for position, argument in enumerate(arguments):
            self._visit(f"argument {position}", argument)
        for name, names in self.reads.modules.items():
            self._visit_globals(vars(sys.modules[name]) if name in sys.modules else {}, names)
        for name in self.reads.imports:
            self._visit(f"module {name}", sys.modules.get(name))
        for name in self.reads.environment:
            self._probe(Probe(f"environment variable {name}", functools.partial(os.environ.get, name)))
        self._visit_settings()
        if "random" in self._names and "numpy.random" in sys.modules:
            self._watch_generator("NumPy's random state", numpy.random.get_bit_generator())  # type: ignore[attr-defined]
        for visit_registry in self._registries:
            visit_registry()
        for path, live, visited in self._globals.values():
            self.guards.dicts.append(WatchedDict(path, live, frozenset(visited), True))

    def _visit_settings(self) -> None:
        for question in self.reads.questions:
            name = question.partition("[")[0].replace(":", ".")
            self._probe(probe := Probe(f"the answer of {name}", asker_of(question)))
            self.missed_by_dynamo += [] if name.rpartition(".")[2] in _AUTOCAST_QUESTIONS else [name]
            if not is_answer(probe.value):
                self.unwatchable.append(f"uses a setting or state that no guard can watch ({name})")
        for module, _, name in (variable.partition(":") for variable in self.reads.variables):
            live = vars(sys.modules[module]) if module in sys.modules else {}
            read, write = functools.partial(live.get, name, MISSING), functools.partial(live.__setitem__, name)
            self._probe(Probe(f"{module}.{name}", read, write, holder=live, name=name))
            self.missed_by_dynamo += [name] if module == "builtins" else []

    def _cannot_watch(self, reason: str) -> None:
        # The trace gives the names that `getattr` has read, so the walk after it meets those objects by name.
        if self.reads.any_name or not self._unnamed_depth:
            self.unwatchable.append(reason)

    def _note(self, path: str, text: str) -> None:
        self.values.append((path, text))

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if kind in PLAIN:
            self.values.append((path, repr(value)))
        elif kind is tuple or kind is frozenset or kind is torch.Size:
            self._visit_items(path, value)
        elif id(value) in self.seen:
            # Which objects are one and the same matters: tied weights, shared modules.
            if not isinstance(value, type | types.ModuleType):
                self._note(path, self.seen[id(value)][0])
            else:
                self._note(path, _name_of(value))
        else:
            if len(self.values) > MAX_VALUES:
                raise CaptureError(f"forward can read more than {MAX_VALUES} Python values")
            self.seen[id(value)] = (path, value)
            self._visit_object(path, value)

    def _visit_object(self, path: str, value: Any) -> None:
        kind = type(value)
        if value is decimal or value is decimal.Decimal or kind is decimal.Decimal:
            self._probe(Probe("the decimal context", _decimal_context))
        if issubclass(kind, torch.Tensor):
            self._visit_tensor(path, value)
        elif issubclass(kind, torch.nn.Module):
            self._visit_module(path, value)
        elif kind is types.FunctionType:
            self._visit_function(path, value)
        elif issubclass(kind, type):
            self._note(path, _name_of(value))
            self._visit_class(value)
            if not is_library(kind.__module__):
                self._visit_class(kind)
                self.missed_by_dynamo += [path] if is_the_programs(kind.__module__) else []
        elif issubclass(kind, types.ModuleType):
            self._note(path, _name_of(value))
            self._visit_namespace(_name_of(value), vars(value), is_library(value.__name__))
        elif issubclass(kind, _SHOWN_BY_REPR) or is_native_enum(kind) or kind.__module__ == "typing":
            self._note(path, repr(value))
            self._visit_additions(path, value)
        elif issubclass(kind, logging.Logger):  # a message that was not worth printing may become so
            self._probe(Probe(f"level of {path}", value.getEffectiveLevel))
        elif value is os.environ:  # the watcher notes each variable that is read
            self._note(path, "os.environ")
        elif issubclass(kind, weakref.ProxyTypes) or issubclass(kind, threading.Thread):
            self._visit_hidden(path, value)
        elif (held := held_by(value)) is not None:
            self._visit_holder(path, value, held)
        else:
            self._visit_instance(path, value)

    def _visit_additions(self, path: str, value: Any) -> None:
        """What the user has added to an object of a library's class, in a subclass or as attributes."""
        if isinstance(live := instance_dict(value), dict) and not is_library(type(value).__module__):
            self._visit_attributes(path, value, live)
        elif isinstance(value, functools.partial) and live:
            self._visit_namespace(path, live)

    def _visit_hidden(self, path: str, value: Any) -> None:
        self._note(path, _name_of(type(value)))
        self._cannot_watch(f"can read a {type(value).__name__}, whose state no guard can watch ({path})")

    def _visit_tensor(self, path: str, tensor: torch.Tensor) -> None:
        while path in self.tensors:  # two closures, say, with one name
            path += "'"
        self.tensors[path] = tensor
        layout = (tuple(tensor.shape), tensor.stride()) if _has_strides(tensor) else None
        self._note(path, f"{type(tensor).__name__} {tensor.dtype} {tensor.device} {layout} {tensor.requires_grad}")
        if self.reads.any_name:
            self._visit(f"{path} attributes", vars(tensor))
        elif self.reads.tensor_attributes or not self._names.isdisjoint(vars(tensor)):
            self._visit_namespace(path, vars(tensor))

    def _visit_module(self, path: str, module: torch.nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(f"{path} is a TorchScript module")
        kind: Any = type(module)
        attributes = vars(module)
        derived = [] if module is self._model else derived_weights(module)
        self.derived_weights += derived
        self._visit_attributes(path, module, attributes, _MODULE_BOOKKEEPING, [weight.name for weight in derived])
        self._probe_attributes(path, module, [name for name in slot_names(kind) if not name.startswith(_OWN_SLOTS)])
        if hasattr(kind, _REPLACED_FORWARD):
            self._probe(Probe(f"{path}.forward", functools.partial(getattr, module, _REPLACED_FORWARD)))
        for members in _MODULE_MEMBERS:
            for name, member in self._watch(path, attributes[members]).items():
                self._visit(f"{path}.{name}", member)
        if module is not self._model:  # the model's own hooks run outside the plan
            for hooks in internals.HOOKS:
                for position, hook in enumerate(self._watch(path, attributes[hooks]).values()):
                    self._visit(f"{path}.{hooks}[{position}]", hook)

    def _visit_attributes(
        self,
        path: str,
        owner: Any,
        live: dict[str, Any],
        skipped: Collection[str] = (),
        unguarded: Collection[str] = (),
    ) -> None:
        self._note(path, _name_of(type(owner)))
        self._visit_class(type(owner))
        self.guards.instances.append(owner)
        # A namespace is compared and printed in C, where no name shows.
        everything = self._reads_every_name() or (type(owner) is types.SimpleNamespace and not self._unnamed_depth)
        names, is_namespace = None if everything else self._names, not isinstance(owner, torch.nn.Module)
        watched = WatchedDict(
            path, live, names, is_namespace, (*unguarded, *(self._unread_marks if everything else ()))
        )
        self.guards.dicts.append(watched)
        for name, value in watched.items.items():
            if name in skipped:
                continue
            if name in self._names:
                self._visit(f"{path}.{name}", value)
            elif not self._is_unread_place(name, value):
                self._visit_unnamed(f"{path}.{name}", value)

    def _is_unread_place(self, name: Any, value: Any) -> bool:
        return huggingface.is_place_of_loading(name, value) and not (self.reads.any_name or name in self._names)

    def _reads_every_name(self) -> bool:
        return self.reads.any_name or (self.reads.computed_names and not self._unnamed_depth)

    def _visit_unnamed(self, path: str, value: Any) -> None:
        """Only a computed name leads here. Unless the code can read any name, look no further than its own names go."""
        self._unnamed_depth += 1
        self._visit(path, value)
        self._unnamed_depth -= 1

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__[:-1]:
            if id(base.__mro__) in self.seen:
                continue
            self.seen[id(base.__mro__)] = ("", base.__mro__)
            live, library = instance_dict(base), is_library(base.__module__)
            position = len(self.guards.library_dicts)
            self._visit_namespace(base.__qualname__, live, library)
            if library:  # `nn.Linear.gain = 2`
                for name, value in self.guards.library_dicts[position].items.items():
                    if type(value) in PLAIN and not name.startswith("__"):
                        self._note(f"{base.__qualname__}.{name}", repr(value))
            if self.reads.any_name and not library:
                self._visit_class_data(base.__qualname__, live)

    def _visit_class_data(self, path: str, live: dict[str, Any]) -> None:
        names = [name for name in live if name not in self._names and not name.startswith(("__", "_abc_"))]
        watched = WatchedDict(path, live, frozenset(names), True)
        self.guards.dicts.append(watched)
        for name, value in watched.items.items():
            self._visit_unnamed(f"{path}.{name}", value)

    def _visit_namespace(self, path: str, live: dict[str, Any], library: bool = False) -> None:
        watched = WatchedDict(path, live, self._names, True)
        (self.guards.library_dicts if library else self.guards.dicts).append(watched)
        for name, value in watched.items.items():
            if not library:
                if name not in ("__file__", "__path__", "__doc__", "__spec__", "__dict__", "__annotations__"):
                    self._visit(f"{path}.{name}", value)
            elif type(value) is types.FunctionType and not is_library(value.__globals__.get("__name__")):
                self._visit(f"{path}.{name}", value)  # the user's patch of a library
            elif callable(value) and not name.startswith("__"):  # Dynamo replaces Module.__init__
                self.library_callables.append(value)

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        code = function.__code__
        library = is_library(function.__globals__.get("__name__"))
        names = self.reads.functions.get(code.co_qualname)
        if library:
            self._note(path, f"{function.__globals__.get('__name__')}.{code.co_qualname}:{code.co_firstlineno}")
            # Many of torch's functions, and what its decorators return, are one piece of code with several closures.
            known = len(self.unwatchable)
            self._visit_closure(path, function)
            if self._unnamed_depth:  # as a decorated method is, which no code that ran has named
                del self.unwatchable[known:]
            return
        if names is None:
            self._note(path, code.co_qualname)
            if vars(function):
                self._visit_namespace(path, vars(function))
            return
        self._note(path, code_digest(code))
        self.reached_code.update(map(id, with_nested(code)))
        self.guards.functions.append(function)
        self._visit(f"{path} defaults", function.__defaults__)
        self._visit(f"{path} keyword defaults", function.__kwdefaults__)
        self._visit_namespace(path, vars(function))
        self._visit_closure(path, function)
        self._visit_globals(function.__globals__, names)

    def _visit_closure(self, path: str, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                contents = cell.cell_contents
            except ValueError:  # never assigned
                continue
            self.guards.cells.append(Cell(f"{name} in the closure of {path}", name, cell, contents))
            self._visit(f"{name} in the closure of {path}", contents)

    def _visit_globals(self, live: dict[str, Any], names: Sequence[str]) -> None:
        path, _, visited = self._globals.setdefault(id(live), ("global", live, set()))
        for name in names:
            if name not in visited:
                visited.add(name)
                value = live.get(name, MISSING)
                if value is not MISSING and value is not STAND_INS.get(name, MISSING) and name != "__file__":
                    self._visit_global(f"{path} {name}", live, name, value)

    def _visit_global(self, path: str, live: dict[str, Any], name: str, value: Any) -> None:
        if huggingface.is_registry_by_model_class(live, name):
            self._registries.append(functools.partial(self._visit_entries_of_modules, path, value))
        elif huggingface.is_registry_of_output_classes(live, name):
            self._registries.append(functools.partial(self._visit_members_met, path, value))
        elif name.startswith(internals.GLOBAL_OF_COMPILED_GRAPH):
            self.unwatchable.append("calls a function that has been given to torch.compile")
        else:
            self._visit(path, value)

    def _visit_entries_of_modules(self, path: str, registry: dict[str, Any]) -> None:
        """The entries for other classes than those of the modules met are out of forward's reach."""
        kinds = {str(kind): kind for kind in map(type, self.guards.instances) if issubclass(kind, torch.nn.Module)}
        self._visit(path, type(registry))
        watched = WatchedDict(path, registry, frozenset(kinds), False)
        self.guards.dicts.append(watched)
        for key, kind in kinds.items():
            if key in watched.items:
                self._visit(f"{path}[{_name_of(kind)}]", watched.items[key])

    def _visit_members_met(self, path: str, registry: set[type]) -> None:
        """Forward adds what it asks for, so after its first call only a removal can change an answer.

        The members stay out of the digest, since other code may add a class that forward meets and never asks for.
        """
        members = [value for _, value in self.seen.values() if issubclass(type(value), type) and value in registry]
        self.guards.probes.append(Probe(path, functools.partial(frozenset(members).issubset, registry)))

    def _visit_holder(self, path: str, holder: Any, held: tuple[Any, ...]) -> None:
        if isinstance(holder, GETTERS):
            self.getter_names.update(re.findall(r"\w+", repr(holder)))
        elif isinstance(holder, Memoized):
            self._visit_kept_results(path, holder)
        elif isinstance(holder, functools.partial) and has_hidden_inputs(holder.func):
            self._cannot_watch(f"can call {holder.func.__name__}, whose answer no guard can watch ({path})")
        for position, item in enumerate(held):
            self._visit(f"{path}<{position}>" if position else path, item)
        self._visit_additions(path, holder)

    def _visit_kept_results(self, path: str, memoized: Any) -> None:
        self.guards.library_dicts.append(kept := KeptResults(path, memoized))
        # Other callers fill the cache too, so a result that cannot change is in the digest only if forward has used it.
        named = [(kept.name_of(key), result) for key, result in kept.items.items()]
        for name, result in sorted(named, key=operator.itemgetter(0)):
            if name in self.reads.memoized or can_change(result):
                self._visit(f"{path}({name[:4]})", result)
        # Dynamo calls the function behind the cache. Libraries know that, and cache constants.
        if is_the_programs(getattr(memoized, "__module__", None)) or any(map(can_change, kept.items.values())):
            self.missed_by_dynamo.append(path)
        for entry in kept.entries():
            self.seen[id(entry)] = (path, entry)
            self.opaque.append(entry)
        if tensors_kept_by(memoized):
            self._probe(probe := Probe(f"tensors kept by {path}", functools.partial(has_changed_tensors, memoized)))
            if probe.value:
                self._cannot_watch(f"can read a tensor that was changed after {path} had cached it")

    def _visit_instance(self, path: str, value: Any) -> None:
        kind: Any = type(value)
        entered = self._visit_contents(path, value)
        if kind in (dict, list, set):
            return
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._cannot_watch(f"can advance an iterator ({path})")
        elif not entered and hides_state(kind):
            self._visit_hidden(path, value)
            return
        entered |= self._probe_attributes(path, value, slot_names(kind))
        if isinstance(value, threading.local):
            self._visit_class(kind)
            self._probe_attributes(path, value, vars(value))
            self._probe(Probe(f"{path} names", lambda: " ".join(sorted(vars(value)))))
        elif isinstance(live := instance_dict(value), dict):
            self._visit_attributes(path, value, live)
        else:
            self._note(path, _name_of(kind))
            self._visit_class(kind)
            if not entered:
                self.opaque.append(value)

    def _probe_attributes(self, path: str, owner: Any, names: Collection[str]) -> bool:
        """For those that are in no dict. Returns whether forward can read any."""
        readable = sorted(name for name in names if name in self._names or self._reads_every_name())
        holder = None if isinstance(owner, threading.local) else owner
        for name in readable:
            read, write = (
                functools.partial(getattr, owner, name, MISSING),
                functools.partial(_set_or_delete, owner, name),
            )
            self._unnamed_depth += name not in self._names
            self._probe(Probe(f"{path}.{name}", read, write, holder=holder, name=name))
            self._unnamed_depth -= name not in self._names
        return bool(readable)

    def _visit_contents(self, path: str, value: Any) -> bool:
        if isinstance(value, dict):
            items = self._watch(path, value)
            if huggingface.is_config_of_diffusers(value):
                items = {name: item for name, item in items.items() if not self._is_unread_place(name, item)}
            if all(type(item) in PLAIN for item in items.values()):
                self._note(path, describe((tuple(items), tuple(items.values()))))
            else:
                self._note(path, describe(tuple(items)))
                for position, item in enumerate(items.values()):  # by position: a key can be a secret too
                    self._visit(f"{path}[{position}]", item)
            for position, key in enumerate(items):
                if type(key) not in PLAIN and not issubclass(type(key), type):
                    self._visit(f"key {position} of {path}", key)
            if isinstance(value, defaultdict):
                self._probe_attributes(path, value, ["default_factory"])
        elif isinstance(value, list | set | deque | bytearray):
            self._watch_sequence(path, value)
            self._visit_items(path, value)
        elif isinstance(value, tuple | frozenset):
            self._visit_items(path, value)
        elif isinstance(value, numpy.ndarray):
            self._visit_array(path, value)
        elif isinstance(value, contextvars.ContextVar):
            self._probe(Probe(path, functools.partial(_value_of, value), value.set))
        elif type(value).__module__.startswith("numpy.random") and hasattr(value, "standard_normal"):
            self._watch_generator(path, getattr(value, "bit_generator", None) or value._bit_generator)
        else:
            return False
        return True

    def _visit_items(self, path: str, items: Collection[Any]) -> None:
        is_set = isinstance(items, set | frozenset)
        ordered = sorted(items, key=describe) if is_set else list(items)
        is_registry = is_set and all(isinstance(item, type) for item in ordered)  # only ever asked what it holds
        if is_set and not is_registry:
            self.set_orders.append(list(map(describe, items)))
        if all(type(item) in PLAIN for item in ordered):
            self._note(path, f"{type(items).__name__}{ordered!r}")
        elif is_registry:
            self._note(path, describe(tuple(ordered)))
        else:
            self._note(path, f"{type(items).__name__} of {len(ordered)}")
            for position, item in enumerate(ordered):
                self._visit(f"{path}[{position}]", item)

    def _visit_array(self, path: str, array: numpy.ndarray) -> None:
        if array.nbytes > MAX_ARRAY_BYTES or array.dtype.hasobject:
            self._note(path, "array")
            self._cannot_watch(f"can read a NumPy array of objects or of over 1 MiB ({path}); make it a buffer")
            return
        if shares_memory(array):
            self._note(path, "array")
            self._cannot_watch(f"can read a NumPy array in memory that others may share ({path})")
            return

        def write(contents: bytes) -> None:
            array[...] = numpy.frombuffer(contents, array.dtype).reshape(array.shape)

        self._probe(Probe(f"{path} layout", lambda: f"{array.dtype.str}{array.dtype.names}{array.shape}"))
        self._probe(Probe(path, array.tobytes, write, holder=array))

    def _watch(self, path: str, live: dict[Any, Any]) -> dict[Any, Any]:
        if not live:
            self._watch_sequence(path, live)
            return {}
        watched = WatchedDict(path, live, None, False)
        self.guards.dicts.append(watched)
        if isinstance(live, OrderedDict):  # its order is kept outside the dict
            self._watch_sequence(path, live)
            return {key: watched.items[key] for key in live}
        return watched.items

    def _watch_sequence(self, path: str, live: Any) -> None:
        if live:
            self.guards.sequences.append((path, live, list(live)))
        else:
            self.guards.empties.append(live)
            self.guards.empty_paths.append(path)

    def _watch_generator(self, path: str, bits: Any) -> None:
        def read() -> str:
            return json.dumps(bits.state, default=numpy.ndarray.tolist)

        self.guards.probes.append(Probe(path, read, lambda text: setattr(bits, "state", json.loads(text)), False))

    def _probe(self, probe: Probe) -> None:
        self.guards.probes.append(probe)
        if probe.value is MISSING:
            self._note(probe.path, "missing")
        else:
            self._visit(probe.path, probe.value)


def _decimal_context() -> str:
    context = decimal.getcontext()
    return f"{context.prec} {context.rounding}"


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _name_of(value: Any) -> str:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}" if is_library(value.__module__) else value.__qualname__
    return str(vars(value).get("__name__"))


def _has_strides(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not torch.nn.parameter.is_lazy(tensor)


def _set_or_delete(owner: Any, name: str, value: Any) -> None:
    if value is MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
