"""Freezes a traced module for a compiler: its layers are merged, and the work on their weights is split off."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.operators.quantizing import Weight
from torch_modcache.passes.freezing import patterns
from torch_modcache.passes.freezing.constants import constants_first, needed_nodes, separated
from torch_modcache.passes.freezing.frozen_layers import widening
from torch_modcache.passes.operators import is_dense, is_view
from torch_modcache.plan.expressions import example
from torch_modcache.plan.preparation import Preparation
from torch_modcache.symbolic.shapes import shapes_as_in_eager
from torch_modcache.symbolic.symbols import SymbolicWorld
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten


def freeze(
    module: fx.GraphModule,
    inputs: list[torch.Tensor],
    frozen: Collection[int],
    world: SymbolicWorld,
    call: Callable[..., Any],
) -> tuple[fx.GraphModule, list[torch.Tensor], Preparation]:
    """`frozen` has positions among the inputs. The new module takes those that it still reads, then the prepared."""
    graph = module.graph
    constant = constants_first(graph, frozen)
    if _keep_layouts_under_as_strided(graph):
        patterns.rewrite(graph, patterns.Freezing(constant, has_own_kernels=False))

    class Retracer(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is widening():  # of a weight that no layer has taken
                return Weight(*args[:3]).widened(args[3])
            return call(aten.reshape.default if target in patterns.RESHAPES else target, list(args), kwargs)

    graph.eliminate_dead_code()
    with torch.no_grad(), world.any_convolution_kernel(), shapes_as_in_eager(), world.mode:
        module = internals.make_fx(lambda *args: Retracer(module).run(*args), tracing_mode="symbolic")(*inputs)
    return _without_constants(module, inputs, frozen, world)


def _keep_layouts_under_as_strided(graph: fx.Graph) -> bool:
    """It reads memory as it lay in the trace, and layers change that. False: it reads memory beyond its own input."""
    readers: Any = graph.find_nodes(op="call_function", target=aten.as_strided.default)
    sources: list[Any] = [reader.args[0] for reader in readers]
    if any(
        one.op != "call_function" or is_view(one) or one.target is operator.getitem or not is_dense(one.meta[VALUE])
        for one in sources
    ):
        return False
    for reader, source in zip(readers, sources, strict=True):
        strides = list(map(example, source.meta[VALUE].stride()))
        order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        with graph.inserting_before(reader):
            relaid = graph.call_function(_in_order, (source, order))
        relaid.meta[VALUE] = source.meta[VALUE]
        reader.update_arg(0, relaid)
    return True


def _in_order(tensor: torch.Tensor, outermost_first: list[int]) -> torch.Tensor:
    dense = tensor.permute(outermost_first).clone(memory_format=torch.contiguous_format)
    return dense.permute([outermost_first.index(dim) for dim in range(tensor.ndim)])


def _without_constants(
    module: fx.GraphModule, inputs: Sequence[torch.Tensor], frozen: Collection[int], world: SymbolicWorld
) -> tuple[fx.GraphModule, list[torch.Tensor], Preparation]:
    preparation, sources = separated(module.graph, frozen)
    arguments = [*(inputs[position] for position in preparation.keeps)]
    arguments += map(world.tensor, preparation.graph.output_specs)
    rest = fx.Graph()
    renamed: dict[fx.Node, fx.Node] = {}
    for node, argument in zip(sources, arguments, strict=True):
        renamed[node] = rest.placeholder(f"input{len(renamed)}")
        renamed[node].meta[VALUE] = argument
    for node in (*needed_nodes(module.graph, sources), module.graph.output_node()):
        renamed[node] = rest.node_copy(node, renamed.__getitem__)
    return fx.GraphModule(module, rest), arguments, preparation
