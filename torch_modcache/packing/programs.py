"""Checks a packed program before it runs. The library checks its text, and this file all that lies around the text.

cpp/src/runner/native.cpp and operators.cpp make the same checks.
"""

from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.errors import DamagedFileError, ModcacheError
from torch_modcache.native import packing  # noqa: F401 - preparations name its operators
from torch_modcache.native.library import NativeError
from torch_modcache.native.program import Program
from torch_modcache.native.running import LoadedProgram
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import Graph, Node, decode_argument, find_operator
from torch_modcache.plan.preparation import Preparation

_NUMBER_KINDS = ("Int", "SymInt", "Float", "SymFloat", "Bool", "SymBool", "Number", "Complex")
_CONSTANT_KINDS = {"ScalarType": torch.dtype, "Layout": torch.layout, "MemoryFormat": torch.memory_format}


def require_operator(name: str) -> Any:
    try:
        return find_operator(name)
    except AttributeError:
        raise ModcacheError(f"the model needs the operator {name}; import what registers it first") from None


def require_valid_program(payload: bytes, preparation: Any, graph: Graph) -> None:
    """`preparation` is as the manifest has it. The errors are DamagedFileError, or one for a missing operator."""
    try:
        program = Program.decode(payload)
        for node in program.operators:
            _require(isinstance(require_operator(node.operator), internals.OpOverload), "it calls no operator")
        loaded = LoadedProgram(program)
        inputs = len(graph.inputs) if preparation is None else _inputs_after(Preparation.from_json(preparation), graph)
        counts = (loaded.symbol_count, loaded.input_count, loaded.result_count)
        _require(counts == (len(graph.symbols), inputs, len(graph.outputs)), "it does not fit its graph")
        operand_counts = loaded.operand_counts()
        _require(len(operand_counts) == len(program.operators), "it lists other operators")
        for node, operand_count in zip(program.operators, operand_counts, strict=True):
            call = _Call(operand_count, loaded.symbol_count)
            _require(call.fits_schema(node), f"its call of {node.operator} does not fit that operator")
    except NativeError as error:
        raise _damage(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError) as error:
        raise _damage(type(error).__name__) from None


def _damage(reason: str) -> DamagedFileError:
    return DamagedFileError(f"the file has a malformed program ({reason})")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _damage(otherwise)


def _inputs_after(preparation: Preparation, graph: Graph) -> int:
    """How many tensors the program then gets. The size carrier is the first that is kept, and is not among them."""
    first = int(bool(graph.symbols))
    preparing, reads, keeps = preparation.graph, preparation.reads, preparation.keeps
    tensors = range(first, first + len(graph.inputs))
    in_range = keeps[:first] == [0] * first and all(type(n) is int and n in tensors for n in [*reads, *keeps[first:]])
    is_whole = preparing.is_consistent() and not preparing.symbols and len(reads) == len(preparing.inputs)
    _require(in_range and is_whole, "its preparation does not fit its graph")
    for node in preparing.nodes:
        require_operator(node.operator)
    return len(keeps) - first + len(preparing.outputs)


class _Call:
    def __init__(self, operand_count: int, symbol_count: int) -> None:
        self._operands, self._symbols = range(operand_count), {f"s{number}" for number in range(symbol_count)}

    def fits_schema(self, node: Node) -> bool:
        """An operator that changed an operand could free memory that the library still points to."""
        schema = internals.schema(find_operator(node.operator))
        if schema.is_mutable or not all(_holds_only_tensors(one.real_type) for one in schema.returns):
            return False
        by_position = dict(zip((one.name for one in schema.arguments), node.args, strict=False))
        given = {**by_position, **node.kwargs}
        known = [one for one in schema.arguments if one.name in given]
        return (
            isinstance(node.args, list)
            and len(known) == len(node.args) + len(node.kwargs)
            and all(one.name in given or one.has_default_value() for one in schema.arguments)
            and all(self._fits(given[one.name], one.real_type) for one in known)
        )

    def _fits(self, value: Any, declared: Any) -> bool:
        if isinstance(declared, torch.OptionalType):
            return value is None or self._fits(value, declared.getElementType())
        if isinstance(declared, torch.ListType):
            return isinstance(value, list) and all(self._fits(item, declared.getElementType()) for item in value)
        kind = declared.kind().removesuffix("Type")
        ((tag, content),) = value.items() if isinstance(value, dict) else [("", value)]
        if kind == "Tensor" and tag == "value":
            return type(content) is int and content in self._operands
        if kind == "Tensor":  # a number stands for a tensor in `x + 1`, and None for one that is undefined
            return value is None or self._is_number(value, tag, content)
        if kind in _CONSTANT_KINDS:
            return tag == "torch" and isinstance(vars(torch).get(content), _CONSTANT_KINDS.get(kind, ()))
        if kind in _NUMBER_KINDS:
            return self._is_number(value, tag, content)
        if kind == "DeviceObj":
            return bool(value == {"device": "cpu"})
        return bool(kind == "String" and isinstance(value, str))

    def _is_number(self, value: Any, tag: str, content: Any) -> bool:
        if tag == "size":
            return self._is_size(content)
        number = decode_argument(value, (), {}) if tag in ("float", "complex") else value
        return isinstance(number, int | float | complex)

    def _is_size(self, data: Any) -> bool:
        if not isinstance(data, list):
            return data in self._symbols if isinstance(data, str) else isinstance(data, int | float)
        name, *operands = data
        evaluate([name, *[1] * len(operands)], {})  # which raises unless there is such an operator
        return all(map(self._is_size, operands))


def _holds_only_tensors(declared: Any) -> bool:
    if isinstance(declared, torch.OptionalType | torch.ListType):
        return _holds_only_tensors(declared.getElementType())
    return isinstance(declared, torch.TensorType)
