"""The steps of a program that run on torch's own kernels.

The library calls an operator by itself if torch's C interface can pass all of its arguments, which leaves out the type
Scalar. For any other it stops, and Python makes the call.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.native.program import is_integer_size, size_text
from torch_modcache.plan.graph import Node, decode_argument, find_operator

# As torch numbers them.
_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_NAMED_CONSTANTS = {
    "ScalarType": {**{name: number for number, name in enumerate(_DTYPES)}, "bool": 11, "bfloat16": 15},
    "MemoryFormat": {"contiguous_format": 0, "preserve_format": 1, "channels_last": 2, "channels_last_3d": 3},
}
# Each is what torch does on the CPU when it is told nothing.
_AS_GOOD_AS_NONE = ({"device": "cpu"}, {"torch": "strided"})
_RETURN_KINDS = {"Tensor": "tensor", "List[Tensor]": "list"}


class _NoBinding(Exception):
    pass


class TorchCall:
    def __init__(self, node: Node, symbol_count: int) -> None:
        self._node, self._operator, self._symbol_count = node, find_operator(node.operator), symbol_count

    def __call__(self, operands: list[torch.Tensor], sizes: Any) -> list[torch.Tensor | None]:
        named = {f"s{number}": sizes[number] for number in range(self._symbol_count)}
        kwargs = {name: decode_argument(value, operands, named) for name, value in self._node.kwargs.items()}
        with torch.no_grad():
            return list(flattened(self._operator(*decode_argument(self._node.args, operands, named), **kwargs)))

    def binding(self) -> str | None:
        """Every argument as this torch's schema has it. None: Python must make the call."""
        if not isinstance(self._operator, internals.OpOverload) or self._operator.namespace != "aten":
            return None
        schema, node = internals.schema(self._operator), self._node
        given = {**dict(zip((one.name for one in schema.arguments), node.args, strict=False)), **node.kwargs}
        returns = [_RETURN_KINDS.get(str(one.type)) for one in schema.returns]
        if None in returns or schema.is_mutable:
            return None
        try:
            arguments = [_text(given.get(one.name, one.default_value), one.real_type) for one in schema.arguments]
        except _NoBinding:
            return None
        return " ".join([schema.name, schema.overload_name or "default", *arguments, "->", *filter(None, returns)])


def flattened(result: Any) -> Iterator[Any]:
    if isinstance(result, list | tuple):
        for item in result:
            yield from flattened(item)
    else:
        yield result


def _text(value: Any, declared: Any) -> str:
    if isinstance(declared, torch.OptionalType):
        is_none = value is None or value in _AS_GOOD_AS_NONE
        return "none" if is_none else f"some {_text(value, declared.getElementType())}"
    if isinstance(declared, torch.ListType) and isinstance(value, list):
        return " ".join(["[", *(_text(item, declared.getElementType()) for item in value), "]"])
    kind, tagged = declared.kind().removesuffix("Type"), value if isinstance(value, dict) else {}
    size = tagged.get("size", value if type(value) is int else None)
    if kind == "Tensor" and type(tagged.get("value")) is int:
        return f"tensor {tagged['value']}"
    if kind in ("Int", "SymInt") and is_integer_size(size):
        return f"integer {size_text(size)}"
    if kind == "Bool" and type(value) is bool:
        return f"integer {int(value)}"
    if kind == "Float" and type(value) in (int, float):
        return f"real {float(value)!r}"
    if kind == "String" and isinstance(value, str) and value.isidentifier():
        return f"text {value}"
    if (number := _NAMED_CONSTANTS.get(kind, {}).get(tagged.get("torch", ""))) is not None:
        return f"integer {number}"
    raise _NoBinding
