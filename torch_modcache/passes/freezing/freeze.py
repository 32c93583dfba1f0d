"""Rewrites a subgraph whose weights do not change, and moves all that depends only on them into a graph of its own."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.operators.quantizing import Weight
from torch_modcache.passes.freezing import patterns
from torch_modcache.passes.freezing.frozen_layers import widening
from torch_modcache.passes.operators import is_dense, is_view
from torch_modcache.passes.own_kernels import CpuKernels
from torch_modcache.plan.expressions import example
from torch_modcache.plan.graph import Graph, Node, TensorSpec, encode_argument, operator_name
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
    kernels: CpuKernels,
) -> tuple[fx.GraphModule, list[torch.Tensor], Preparation]:
    """`frozen` has positions among the inputs. The new module takes those that it still reads, then the prepared."""
    graph = module.graph
    graph.eliminate_dead_code()
    constant = _constants(graph, frozen)
    start = next(node for node in graph.nodes if node.op != "placeholder" and node not in constant)
    for node in [node for node in graph.nodes if node in constant and node.op != "placeholder"]:
        start.prepend(node)  # so that a merged layer finds every weight ready
    if _keep_layouts_under_as_strided(graph):
        patterns.rewrite(graph, patterns.Freezing(constant, kernels))

    class Retracer(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is widening():  # of a weight that no layer has taken
                return Weight(*args[:3]).widened(args[3])
            return kernels.call(aten.reshape.default if target in patterns.RESHAPES else target, list(args), kwargs)

    graph.eliminate_dead_code()
    with torch.no_grad(), world.any_convolution_kernel(), shapes_as_in_eager(), world.mode:
        module = internals.make_fx(lambda *args: Retracer(module).run(*args), tracing_mode="symbolic")(*inputs)
    return _separate(module, inputs, frozen, world)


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


def _constants(graph: fx.Graph, frozen: Collection[int]) -> set[fx.Node]:
    constant = {node for position, node in enumerate(graph.find_nodes(op="placeholder")) if position in frozen}
    # The caller may change an output, so each call must make its own.
    outputs = list(graph.output_node().all_input_nodes)
    for node in outputs:
        if node.op == "call_function" and (is_view(node) or node.target is operator.getitem):
            outputs += node.all_input_nodes[:1]
    for node in graph.nodes:
        is_portable = node.target in (operator.getitem, widening()) or getattr(node.target, "namespace", "") == "aten"
        if is_portable and node.all_input_nodes and constant.issuperset(node.all_input_nodes) and node not in outputs:
            constant.add(node)
    return constant


def _separate(
    module: fx.GraphModule, inputs: Sequence[torch.Tensor], frozen: Collection[int], world: SymbolicWorld
) -> tuple[fx.GraphModule, list[torch.Tensor], Preparation]:
    graph = module.graph
    graph.eliminate_dead_code()
    sources, constant = graph.find_nodes(op="placeholder"), _constants(graph, frozen)
    for node in reversed(graph.nodes):  # a view costs nothing to take again
        if node in constant and node.op != "placeholder" and is_view(node) and not constant.issuperset(node.users):
            constant.remove(node)
    body = [node for node in graph.nodes if node in constant and node.op != "placeholder"]
    prepared = [node for node in body if not constant.issuperset(node.users)]
    reads = [position for position, node in enumerate(sources) if not set(body).isdisjoint(node.users)]
    keeps = [
        position
        for position, node in enumerate(sources)
        if position not in frozen or not constant.issuperset(node.users)
    ]

    numbers = {node: number for number, node in enumerate([*(sources[position] for position in reads), *body])}

    def encoded(value: Any) -> Any:
        return encode_argument(value, numbers.__getitem__, str)

    nodes = [
        Node(
            operator_name(node.target),
            encoded(node.args),
            {name: encoded(value) for name, value in node.kwargs.items()},
        )
        for node in body
    ]
    specs = [TensorSpec.of(node.meta[VALUE]) for node in prepared]
    preparing = Graph(
        [], [TensorSpec.of(inputs[position]) for position in reads], nodes, [numbers[node] for node in prepared], specs
    )

    rest = fx.Graph()
    renamed: dict[fx.Node, fx.Node] = {}
    for node in (*(sources[position] for position in keeps), *prepared):
        renamed[node] = rest.placeholder(f"input{len(renamed)}")
        renamed[node].meta[VALUE] = node.meta[VALUE]
    for node in graph.nodes:
        if node not in constant and node not in renamed:
            renamed[node] = rest.node_copy(node, renamed.__getitem__)
    arguments = [*(inputs[position] for position in keeps), *map(world.tensor, specs)]
    for node, argument in zip(rest.find_nodes(op="placeholder"), arguments, strict=True):
        node.meta[VALUE] = argument
    return fx.GraphModule(module, rest), arguments, Preparation(preparing, reads, keeps)
