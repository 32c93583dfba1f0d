"""Makes a graph safe to generate CPU code for.

Eager raises on an index out of range or an integer division by zero. In a threaded kernel either would end the
process. So each such operand is replaced by a harmless one, and the graph returns one more tensor, which says whether
all were valid.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_modcache.backends.fx_module import traced_module
from torch_modcache.backends.inductor.accumulation import with_eagers_accumulation
from torch_modcache.backends.inductor.recurrent_layers import with_whole_layers
from torch_modcache.passes.operands import CHECKED_OPERATORS, OperandChecks
from torch_modcache.plan.graph import Function, Graph
from torch_modcache.plan.interpreter import Interpreter, call_operator
from torch_modcache.symbolic.symbols import SymbolicWorld


class InvalidInputError(RuntimeError):
    """The runtime answers this by calling the plain model, which raises its own error."""


def checked_module(
    graph: Graph, world: SymbolicWorld, call: Callable[..., Any] = call_operator
) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """The graph with its checks as an fx module, and inputs for it that have no data."""
    interpreter = Interpreter(graph)

    def run(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        checks = OperandChecks(partial(with_eagers_accumulation, partial(with_whole_layers, call)))
        outputs = interpreter(arguments, checks.call)
        return [*outputs, torch.stack(checks.valid).all()] if checks.valid else outputs

    return traced_module(graph, world, run)


def raising_on_invalid(function: Function, graph: Graph) -> Function:
    """Turns the extra output of a checked module into an exception."""
    if not any(node.operator.split(".")[1] in CHECKED_OPERATORS for node in graph.nodes if "." in node.operator):
        return function
    count = len(graph.outputs)

    def run(arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        outputs = function(arguments)
        if len(outputs) > count and not outputs[count]:
            raise InvalidInputError("an index is out of range, or an integer is divided by zero")
        return outputs[:count]

    return run
