"""Takes nested arguments and results apart into tensors and a hashable outline, and puts them together again."""

import enum
import struct
import types
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from typing import Any

import numpy
import torch

from torch_modcache.cache.keys import digest
from torch_modcache.errors import CaptureError
from torch_modcache.plan.expressions import SYMBOLIC

MAX_DEPTH = 32

# An outline is a tuple that starts with one of these.
TENSOR, LEAF, SEQUENCE, MAPPING, OBJECT = "tensor", "leaf", "sequence", "mapping", "object"
Outline = tuple[Any, ...]

PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_BY_IDENTITY = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.MethodType, torch.nn.Module)


class Flattened:
    """Collects the parts of a value. A tensor that appears twice is listed once."""

    __slots__ = ("_positions", "_shared", "classes", "leaves", "outline", "tensors")

    def __init__(self, value: Any, shared: Container[int] = ()) -> None:
        """`shared` has the ids of objects that outlive the call, which are kept whole."""
        self.tensors: list[torch.Tensor] = []
        self.leaves: list[Any] = []
        self.classes: list[type] = []
        self._positions: dict[int, int] = {}
        self._shared = shared
        self.outline = self._visit(value, 0)

    def digest(self, varying: Container[int]) -> str:
        """Covers everything but the tensors and the leaves at the `varying` positions."""
        fixed = tuple(leaf for position, leaf in enumerate(self.leaves) if position not in varying)
        return digest(describe((self.outline, fixed)))

    def _visit(self, value: Any, depth: int) -> Outline:
        kind: Any = type(value)
        if isinstance(value, torch.Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
            return (TENSOR, position)
        if kind in PLAIN or id(value) in self._shared:
            return self._leaf(value)
        if depth > MAX_DEPTH:
            raise CaptureError(f"an argument or result is nested more than {MAX_DEPTH} deep, or contains itself")
        depth += 1
        if kind is tuple or kind is list:
            return (SEQUENCE, kind, tuple([self._visit(item, depth) for item in value]))
        if kind is dict:
            return (MAPPING, kind, self._items(value, depth), ())
        if isinstance(value, (*_BY_IDENTITY, *SYMBOLIC, numpy.generic)):
            return self._leaf(value)
        self.classes.append(kind)
        if isinstance(value, tuple) and not getattr(value, "__dict__", None):
            return (SEQUENCE, kind, tuple([self._visit(item, depth) for item in value]))
        base = _native_base(kind)
        if base is object or base is types.SimpleNamespace:
            return (OBJECT, kind, (), self._items(_attributes(value), depth))
        if base is dict or base is OrderedDict:
            return (MAPPING, kind, self._items(dict(base.items(value)), depth), self._items(_attributes(value), depth))
        raise CaptureError(f"an argument or result is a {kind.__name__}, which cannot be taken apart")

    def _leaf(self, value: Any) -> Outline:
        self.leaves.append(value)
        return (LEAF,)

    def _items(self, mapping: dict[Any, Any], depth: int) -> tuple[tuple[Any, Outline], ...]:
        return tuple([(key, self._visit(item, depth)) for key, item in mapping.items()])


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Empty for a value that cannot be taken apart."""
    try:
        return Flattened(value).tensors
    except CaptureError:
        return []


def leaf_key(value: Any) -> Any:
    """Tells apart what `==` does not (1, 1.0 and True; 0.0 and -0.0), and makes NaN equal itself."""
    return (type(value), struct.pack("d", value) if isinstance(value, float) else value)


def describe(value: Any) -> str:
    """An outline or a leaf as text that is the same in every process."""
    if isinstance(value, tuple):
        return f"({','.join(map(describe, value))})"
    if type(value) in PLAIN or isinstance(value, enum.Enum | numpy.generic):
        return repr(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))


Builder = Callable[[Sequence[Any], Sequence[Any]], Any]


def builder(outline: Outline) -> Builder:
    """A function of tensors and leaves that makes a fresh value of this outline. It runs no __init__."""
    return _builder(outline, iter(range(2**31)))


def _builder(outline: Outline, leaf_positions: Iterator[int]) -> Builder:
    tag = outline[0]
    if tag == TENSOR:
        position = outline[1]
        return lambda tensors, leaves: tensors[position]
    if tag == LEAF:
        position = next(leaf_positions)
        return lambda tensors, leaves: leaves[position]
    kind = outline[1]
    if tag == SEQUENCE:
        parts = [_builder(part, leaf_positions) for part in outline[2]]
        make: Any = getattr(kind, "_make", kind)
        return lambda tensors, leaves: make([part(tensors, leaves) for part in parts])

    items, attributes = ([(key, _builder(part, leaf_positions)) for key, part in pairs] for pairs in outline[2:])
    base: Any = _native_base(kind)

    def build(tensors: Sequence[Any], leaves: Sequence[Any]) -> Any:
        value = base.__new__(kind)
        for key, part in items:
            base.__setitem__(value, key, part(tensors, leaves))
        for name, part in attributes:
            object.__setattr__(value, name, part(tensors, leaves))
        return value

    return build


@cache
def _native_base(kind: type) -> type:
    """The nearest class written in C, whose contents attributes do not show."""
    immutable_type = 1 << 8
    return next(
        base for base in kind.__mro__ if base.__flags__ & immutable_type or type(vars(base).get("__new__")) is type(len)
    )


def slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name) for name in slot_names(type(value)) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}
