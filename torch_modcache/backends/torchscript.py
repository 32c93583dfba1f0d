"""Runs a subgraph in TorchScript's interpreter, which needs no C++ compiler. The code is TorchScript source."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from torch_modcache.backends.base import BaseBackend
from torch_modcache.backends.protocol import Code
from torch_modcache.errors import CompileError
from torch_modcache.plan.expressions import Expression
from torch_modcache.plan.graph import GETITEM, Function, Graph, runnable

_INFIX = ("+", "*", "**", "/", "//", "%")
_FUNCTIONS = {"max": "max", "min": "min", "abs": "abs", "float": "float", "trunc": "int"}
_OPERATORS = {"floor": "torch.floor", "ceil": "torch.ceil", "sqrt": "torch.sqrt"}
# TorchScript passes these as the numbers of their C++ enums.
_ENUMS = {
    name: number
    for names in (
        "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool - - - bfloat16",
        "strided",
        "contiguous_format preserve_format channels_last channels_last_3d",
    )
    for number, name in enumerate(names.split())
}


class TorchScriptBackend(BaseBackend):
    name = "torchscript"

    def unavailable(self, device: str) -> str | None:
        present = hasattr(torch.jit, "script") and hasattr(torch.jit, "CompilationUnit")
        return None if present else f"torch {torch.__version__} has no TorchScript"

    def without_files(self) -> Self:
        return self

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        first = len(graph.inputs)
        lines = [f"{name} = arguments[0].size({dim})" for dim, name in enumerate(graph.symbols, graph.empty_carrier)]
        lines += [f"v{number} = arguments[{number + bool(graph.symbols)}]" for number in range(first)]
        for number, node in enumerate(graph.nodes, first):
            args = [*map(_argument, node.args), *(f"{name}={_argument(value)}" for name, value in node.kwargs.items())]
            if node.operator == GETITEM:
                lines.append(f"v{number} = {args[0]}[{args[1]}]")
            else:
                lines.append(f"v{number} = {runnable(node.operator).rpartition('.')[0]}({', '.join(args)})")
        lines.append(f"return [{', '.join(f'v{number}' for number in graph.outputs)}]")
        body = "".join(f"    {line}\n" for line in lines)
        return Code(f"def run(arguments: List[Tensor]) -> List[Tensor]:\n{body}".encode())

    def load(self, data: bytes, graph: Graph, device: str) -> Function:
        unit: Any = torch.jit.CompilationUnit()
        unit.define(data.decode(), {"torch": torch, "aten": torch.ops.aten, "prims": torch.ops.prims}.get)
        function = unit.run

        def run(arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            # The optimizer merges equal tensors and keeps constant ones, so a caller's output could change later.
            with torch.jit.optimized_execution(False):
                return function(arguments)

        return run


def _argument(data: Any) -> str:
    if isinstance(data, list):
        return f"[{', '.join(map(_argument, data))}]"
    if not isinstance(data, dict):
        return repr(data)
    ((kind, content),) = data.items()
    if kind == "value":
        return f"v{content}"
    if kind == "size":
        return _size(content)
    if kind == "torch" and content in _ENUMS:
        return str(_ENUMS[content])
    if kind in ("float", "device"):
        return f"{'float' if kind == 'float' else 'torch.device'}({content!r})"
    raise CompileError(f"TorchScript has no literal for {content}")


def _size(expression: Expression) -> str:
    if not isinstance(expression, list):
        return str(expression)
    name, operands = expression[0], [_size(operand) for operand in expression[1:]]
    if name == "**" and isinstance(expression[2], int) and expression[2] > 0:  # its own ** gives a float
        name, operands = "*", operands[:1] * expression[2]
    if name in _INFIX:
        return f"({f' {name} '.join(operands)})"
    if function := _FUNCTIONS.get(name) or _OPERATORS.get(name):
        return f"{function}({', '.join(operands)})"
    raise CompileError(f"TorchScript cannot compute a size with {name}")
