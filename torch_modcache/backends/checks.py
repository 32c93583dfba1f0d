"""Makes a graph safe to generate CPU code for.

Eager raises on an index out of range or an integer division by zero. In a threaded kernel either would end the
process. So each such operand is replaced by a harmless one, and the graph returns one more tensor, which says whether
all were valid.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.backends.fx_module import traced_module
from torch_modcache.cache.compiled import Function
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.interpreter import Interpreter, call_operator
from torch_modcache.plan.operators import DIVISIONS, named_arguments, short_name
from torch_modcache.plan.symbols import SymbolicWorld

# These take (self, dim, index). The value says whether eager counts a negative index from the end.
_ALONG_A_DIMENSION = {
    **dict.fromkeys(("gather", "index_select", "index_add", "index_copy"), False),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), False),
    "index_fill": True,
}


class InvalidInputError(RuntimeError):
    """The runtime answers this by calling the plain model, which raises its own error."""


class _Checks:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call
        self.valid: list[torch.Tensor] = []

    def call(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(operator, internals.OpOverload) and any(getattr(arg, "is_cpu", False) for arg in args[:2]):
            self._replace_operands(operator, args, kwargs)
        return self._call(operator, args, kwargs)

    def _replace_operands(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        name, source = short_name(operator), args[0]
        if isinstance(source, torch.Tensor) and not source.is_cpu:
            return
        if name == "embedding":
            args[1] = self._index(args[1], source.shape[0], from_end=False)
        elif name == "take":
            args[1] = self._index(args[1], source.numel(), from_end=True)
        elif name in _ALONG_A_DIMENSION:
            args[2] = self._index(args[2], source.shape[args[1]] if source.ndim else 1, _ALONG_A_DIMENSION[name])
        elif name in ("index", "index_put", "_index_put_impl"):
            dim = 0
            for position, index in enumerate(args[1]):
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                if index is not None and not is_mask:
                    args[1][position] = self._index(index, source.shape[dim], from_end=True)
                dim += index.ndim if is_mask else 1
        elif name in DIVISIONS and _is_integer(source) and isinstance(args[1], torch.Tensor) and _is_integer(args[1]):
            gives_integers = name != "div" or named_arguments(operator, args, kwargs).get("rounding_mode")
            if gives_integers:
                args[1] = self._only_where(args[1] != 0, args[1], 1)

    def _index(self, index: torch.Tensor, size: int, from_end: bool) -> torch.Tensor:
        return self._only_where((index >= (-size if from_end else 0)) & (index < size), index, 0)

    def _only_where(self, valid: torch.Tensor, operand: torch.Tensor, harmless: int) -> torch.Tensor:
        self.valid.append(valid.all())
        return torch.where(valid, operand, torch.full_like(operand, harmless))


def _is_integer(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return not (operand.is_floating_point() or operand.is_complex())
    return isinstance(operand, int | torch.SymInt)


def checked_module(
    graph: Graph, world: SymbolicWorld, call: Callable[..., Any] = call_operator
) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """The graph with its checks as an fx module, and inputs for it that have no data."""
    interpreter = Interpreter(graph)

    def run(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        checks = _Checks(call)
        outputs = interpreter(arguments, checks.call)
        return [*outputs, torch.stack(checks.valid).all()] if checks.valid else outputs

    return traced_module(graph, world, run)


def raising_on_invalid(function: Function, graph: Graph) -> Function:
    """Turns the extra output of a checked module into an exception."""
    risky = {"embedding", "take", "index", "index_put", "_index_put_impl", *_ALONG_A_DIMENSION, *DIVISIONS}
    if not any(node.operator.split(".")[1] in risky for node in graph.nodes if "." in node.operator):
        return function
    count = len(graph.outputs)

    def run(arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        outputs = function(arguments)
        if len(outputs) > count and not outputs[count]:
            raise InvalidInputError("an index is out of range, or an integer is divided by zero")
        return outputs[:count]

    return run
