"""Takes nested arguments and results apart into tensors and a hashable outline, and puts them together again."""

import enum
import gc
import struct
import types
from collections import OrderedDict, UserDict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy
import torch

from torch_modcache import huggingface
from torch_modcache.digests import digest
from torch_modcache.errors import CaptureError, NeedsInterpreter
from torch_modcache.plan.expressions import SYMBOLIC

MAX_DEPTH = 32
_MOST_CLASSES = 512  # to remember facts about, since that keeps them alive

# An outline is a tuple that starts with one of these.
TENSOR, LEAF, SEQUENCE, MAPPING, OBJECT, KNOWN = "tensor", "leaf", "sequence", "mapping", "object", "known"
Outline = tuple[Any, ...]

PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_BY_IDENTITY = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.MethodType, torch.nn.Module)


@dataclass(frozen=True, slots=True)
class Unread:
    """Stands for what a tokenizer's output carries beside its tensors. A trace that uses it fails."""

    original: Any = field(compare=False)

    def __bool__(self) -> bool:
        raise CaptureError("forward reads a tokenizer's encodings")


_LEAF_CLASSES = (*_BY_IDENTITY, *SYMBOLIC, numpy.generic, Unread)


class Flattened:
    """The parts of a value. A tensor, or a container that can change, is listed once however often it appears."""

    __slots__ = ("_positions", "_shared", "classes", "containers", "leaves", "outline", "tensors")

    def __init__(self, value: Any, shared: Container[int] = (), given: Sequence[Any] = ()) -> None:
        """`shared` has the ids of objects that outlive the call, which are kept whole.

        `given` has the containers of a call's arguments, which its result refers to by position.
        """
        self.containers = list(given)
        self.tensors: list[torch.Tensor] = []
        self.leaves: list[Any] = []
        self.classes: list[type] = []
        self._positions = {id(container): position for position, container in enumerate(given)} if given else {}
        self._shared = shared
        self.outline = self._visit(value, 0)

    def digest(self, varying: Container[int]) -> str:
        """Covers everything but the tensors and the leaves at the `varying` positions."""
        fixed = tuple(leaf for position, leaf in enumerate(self.leaves) if position not in varying)
        return digest(describe((self.outline, fixed)))

    def _visit(self, value: Any, depth: int) -> Outline:
        kind: Any = type(value)
        if kind in PLAIN:
            self.leaves.append(value)
            return (LEAF,)
        if kind is torch.Tensor or isinstance(value, torch.Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
            return (TENSOR, position)
        if id(value) in self._positions:
            return (KNOWN, self._positions[id(value)])
        if id(value) in self._shared:
            return self._leaf(value)
        if depth > MAX_DEPTH:
            raise CaptureError(f"an argument or result is nested more than {MAX_DEPTH} deep")
        depth += 1
        if kind is tuple or kind is list:
            if kind is list:
                self._note_container(value)
            return (SEQUENCE, kind, tuple([self._visit(item, depth) for item in value]))
        if kind is dict:
            self._note_container(value)
            return (MAPPING, kind, self._items(value, depth), ())
        if is_simple_class(kind):  # as each layer of a key/value cache is
            self.classes.append(kind)
            self._note_container(value)
            return (OBJECT, kind, (), self._items(value.__dict__, depth))
        if isinstance(value, _LEAF_CLASSES):
            return self._leaf(value)
        self.classes.append(kind)
        if isinstance(value, tuple) and not getattr(value, "__dict__", None):
            return (SEQUENCE, kind, tuple([self._visit(item, depth) for item in value]))
        base = native_base(kind)
        self._note_container(value)
        if base is object or base is types.SimpleNamespace:
            attributes = attributes_of(value)
            if huggingface.is_tokenizer_output(value, attributes):
                attributes[huggingface.ENCODINGS] = Unread(attributes[huggingface.ENCODINGS])
            return (OBJECT, kind, (), self._items(attributes, depth))
        if base is dict or base is OrderedDict:
            return (
                MAPPING,
                kind,
                self._items(dict(base.items(value)), depth),
                self._items(attributes_of(value), depth),
            )
        raise NeedsInterpreter(f"an argument or result is a {kind.__name__}, which cannot be taken apart")

    def _note_container(self, value: Any) -> None:
        self._positions[id(value)] = len(self.containers)
        self.containers.append(value)

    def _leaf(self, value: Any) -> Outline:
        self.leaves.append(value)
        return (LEAF,)

    def _items(self, mapping: dict[Any, Any], depth: int) -> tuple[tuple[Any, Outline], ...]:
        return tuple([(key, self._visit(item, depth)) for key, item in mapping.items()])


def tensors_in(value: Any) -> list[torch.Tensor]:
    return Flattened(value).tensors


def has_plain_data(tensor: torch.Tensor) -> bool:
    ordinary = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return ordinary and not torch.nn.parameter.is_lazy(tensor)


def leaf_count(outline: Outline) -> int:
    if outline[0] == SEQUENCE:
        return sum(map(leaf_count, outline[2]))
    if outline[0] in (MAPPING, OBJECT):
        return sum(leaf_count(part) for _, part in (*outline[2], *outline[3]))
    return int(outline[0] == LEAF)


def leaf_key(value: Any) -> Any:
    """Tells apart what `==` does not (1, 1.0 and True; 0.0 and -0.0), and makes NaN equal itself."""
    return (type(value), struct.pack("d", value) if isinstance(value, float) else value)


def same_value(given: Any, expected: Any) -> bool:
    is_plain = expected is None or isinstance(expected, bool | int | float | complex | str | torch.dtype | torch.device)
    return is_plain and type(given) is type(expected) and bool(leaf_key(given) == leaf_key(expected))


def describe(value: Any) -> str:
    """An outline or a leaf as text that is the same in every process."""
    if isinstance(value, tuple):
        return f"({','.join(map(describe, value))})"
    if type(value) in PLAIN or isinstance(value, enum.Enum | numpy.generic):
        return repr(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))


Builder = Callable[[Sequence[Any], Sequence[Any], list[Any]], Any]


def builder(outline: Outline) -> Builder:
    """A function of tensors, leaves and given containers that makes a fresh value of this outline.

    It runs no __init__, and adds the containers that it makes to the list.
    """
    return _builder(outline, iter(range(2**31)))


def _builder(outline: Outline, leaf_positions: Iterator[int]) -> Builder:
    tag = outline[0]
    position = next(leaf_positions) if tag == LEAF else outline[1]
    if tag == TENSOR:
        return lambda tensors, leaves, containers: tensors[position]
    if tag == LEAF:
        return lambda tensors, leaves, containers: leaves[position]
    if tag == KNOWN:
        return lambda tensors, leaves, containers: containers[position]
    kind = outline[1]
    if tag == SEQUENCE:
        if kind is tuple and all(part[0] in (TENSOR, LEAF) for part in outline[2]):
            return _flat_builder(outline[2], leaf_positions)
        parts = [_builder(part, leaf_positions) for part in outline[2]]
        make: Any = getattr(kind, "_make", kind)

        def build_list(tensors: Sequence[Any], leaves: Sequence[Any], containers: list[Any]) -> Any:
            value: list[Any] = []
            containers.append(value)
            value += [part(tensors, leaves, containers) for part in parts]
            return value

        if kind is list:
            return build_list
        return lambda tensors, leaves, containers: make([part(tensors, leaves, containers) for part in parts])

    items, attributes = ([(key, _builder(part, leaf_positions)) for key, part in pairs] for pairs in outline[2:])
    base: Any = native_base(kind)

    def build(tensors: Sequence[Any], leaves: Sequence[Any], containers: list[Any]) -> Any:
        containers.append(value := base.__new__(kind))
        for key, part in items:
            base.__setitem__(value, key, part(tensors, leaves, containers))
        for name, part in attributes:
            object.__setattr__(value, name, part(tensors, leaves, containers))
        return value

    return build


def _flat_builder(parts: Sequence[Outline], leaf_positions: Iterator[int]) -> Builder:
    """It spares a call for each item."""
    places = [(True, part[1]) if part[0] == TENSOR else (False, next(leaf_positions)) for part in parts]
    return lambda tensors, leaves, containers: tuple(
        [tensors[n] if is_tensor else leaves[n] for is_tensor, n in places]
    )


@lru_cache(_MOST_CLASSES)
def native_base(kind: type) -> type:
    """The nearest class written in C, whose contents attributes do not show."""
    immutable_type = 1 << 8
    return next(
        base for base in kind.__mro__ if base.__flags__ & immutable_type or type(vars(base).get("__new__")) is type(len)
    )


@lru_cache(_MOST_CLASSES)
def slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


@lru_cache(_MOST_CLASSES)
def is_simple_class(kind: type) -> bool:
    """Whether all that its instances hold is in their `__dict__`, and they are no more than that."""
    is_special = issubclass(kind, (*_LEAF_CLASSES, UserDict)) or any(
        "__class__" in vars(one) for one in kind.__mro__[:-1]
    )
    return native_base(kind) is object and bool(kind.__dictoffset__) and not (slot_names(kind) or is_special)


def attributes_of(value: Any) -> dict[str, Any]:
    kind: Any = type(value)
    slots = {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def instance_dict(value: Any) -> Any:
    """The dict that holds an object's attributes, or None. None of the object's own code runs."""
    if issubclass(type(value), type):
        return gc.get_referents(vars(value))[0]  # the dict behind the read-only proxy
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
