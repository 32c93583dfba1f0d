"""A graph as an fx module, which is what compilers take."""

from collections.abc import Callable, Sequence

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.symbolic.compositions import composed_as_in_eager
from torch_modcache.symbolic.symbols import SymbolicWorld, tracing_lock


def traced_module(
    graph: Graph, world: SymbolicWorld, run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]] | None = None
) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """Also returns inputs for the module that have no data. `run` replaces the graph's plain interpreter."""
    function = run or Interpreter(graph)
    inputs = [world.tensor(spec) for spec in graph.argument_specs()]
    with tracing_lock, torch.no_grad(), world.any_convolution_kernel(), composed_as_in_eager(), world.mode:
        return internals.make_fx(lambda *arguments: function(arguments), tracing_mode="symbolic")(*inputs), inputs
