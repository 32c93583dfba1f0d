"""Rewrites a subgraph whose weights do not change, and moves all that depends only on them into a graph of its own."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.backends.inductor.own_kernels import CpuKernels
from torch_modcache.backends.protocol import Preparation
from torch_modcache.plan.expressions import example
from torch_modcache.plan.graph import Graph, Node, TensorSpec, encode_argument, operator_name
from torch_modcache.plan.operators import is_view
from torch_modcache.plan.shapes import shapes_as_in_eager
from torch_modcache.plan.symbols import SymbolicWorld
from torch_modcache.plan.traced import VALUE

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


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
    if not graph.find_nodes(op="call_function", target=aten.as_strided.default):  # which depends on the old layouts
        _rewrite_linears(graph, constant, kernels)
        for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
            _rewrite_convolution(node, constant, kernels)

    class Retracer(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            return kernels.call(aten.reshape.default if target in _RESHAPES else target, list(args), kwargs)

    graph.eliminate_dead_code()
    with torch.no_grad(), world.any_convolution_kernel(), shapes_as_in_eager(), world.mode:
        module = internals.make_fx(lambda *args: Retracer(module).run(*args), tracing_mode="symbolic")(*inputs)
    return _separate(module, inputs, frozen, world)


def _constants(graph: fx.Graph, frozen: Collection[int]) -> set[fx.Node]:
    constant = {node for position, node in enumerate(graph.find_nodes(op="placeholder")) if position in frozen}
    # The caller may change an output, so each call must make its own.
    outputs = list(graph.output_node().all_input_nodes)
    for node in outputs:
        if node.op == "call_function" and (is_view(node) or node.target is operator.getitem):
            outputs += node.all_input_nodes[:1]
    for node in graph.nodes:
        is_portable = node.target is operator.getitem or getattr(node.target, "namespace", "") == "aten"
        if is_portable and node.all_input_nodes and constant.issuperset(node.all_input_nodes) and node not in outputs:
            constant.add(node)
    return constant


def _replace(node: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, args)
    new.meta[VALUE] = node.meta[VALUE]
    node.replace_all_uses_with(new)
    return new


def _rewrite_linears(graph: fx.Graph, constant: set[fx.Node], kernels: CpuKernels) -> None:
    """Layers that read the same input, as those for query, key and value do, become one."""

    def linear(x: torch.Tensor, transposed: list[torch.Tensor], biases: list[torch.Tensor]) -> Any:
        weight = torch.cat([one.t() for one in transposed]) if transposed[1:] else transposed[0].t()
        bias = torch.cat(biases) if biases else None
        merged = kernels.linear(x, weight, bias) if kernels.serve(weight) else aten.linear(x, weight, bias)
        return merged.split([one.shape[1] for one in transposed], 1)

    siblings: dict[Any, list[Any]] = defaultdict(list)
    for node in graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs and node not in constant:
            *bias, x, transposed = node.args
            if constant.issuperset([transposed, *bias]) and all(_shape(one) == _shape(transposed)[1:] for one in bias):
                while x.target in _RESHAPES:
                    x = x.args[0]
                siblings[x, _shape(transposed)[0], len(bias)].append(node)
    for nodes in siblings.values():
        with graph.inserting_before(nodes[0]):
            biases = [one for node in nodes for one in node.args[:-2]]
            merged = graph.call_function(linear, (nodes[0].args[-2], [node.args[-1] for node in nodes], biases))
        for position, node in enumerate(nodes):
            _replace(node, operator.getitem, merged, position)


def _rewrite_convolution(node: Any, constant: set[fx.Node], kernels: CpuKernels) -> None:
    """Folds a batch norm that follows into the weights. Our kernel also takes in a residual sum and a ReLU."""
    x, weight, bias, stride, padding, dilation, transposed, _, groups = node.args
    if transposed or node in constant or not constant.issuperset(filter(None, (weight, bias))):
        return
    last, norm, residual, relu = node, None, None, False
    after = _only_user(last, aten._native_batch_norm_legit_no_training.default)
    result = after and _only_user(after, operator.getitem)
    if result and result.args[1] == 0 and constant.issuperset(after.all_input_nodes[1:]) and after.args[0] is node:
        last, norm = result, (*after.args[1:5], after.args[6])
    is_ours = kernels.serve_convolution(weight.meta[VALUE], stride, padding, dilation, transposed, groups)
    if (
        is_ours
        and (after := _only_user(last, aten.add.Tensor))
        and not after.kwargs
        and len(after.all_input_nodes) == 2
    ):
        (other,) = (source for source in after.all_input_nodes if source is not last)
        if (
            len(
                {
                    str((getattr(one.meta[VALUE], "shape", None), getattr(one.meta[VALUE], "dtype", None)))
                    for one in (last, other)
                }
            )
            == 1
        ):
            last, residual = after, other
    if is_ours and (after := _only_user(last, aten.relu.default)):
        last, relu = after, True

    def convolution(x: Any, weight: Any, bias: Any, norm: Any, residual: Any, *settings: Any) -> torch.Tensor:
        if norm:
            weight, bias = _folded(weight, bias, *norm)
        if not is_ours:
            weight = weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight
            return aten.convolution(x, weight, bias, *settings)
        return kernels.convolve(x, weight, bias, stride, padding, residual, relu)

    _replace(last, convolution, x, weight, bias, norm, residual, *node.args[3:])
    while last is not node:  # so that the residual has one user again
        source = next(one for one in last.all_input_nodes if one is not residual)
        node.graph.erase_node(last)
        last = source
    node.graph.erase_node(node)


def _folded(weight: Any, bias: Any, gain: Any, shift: Any, mean: Any, variance: Any, epsilon: float) -> tuple[Any, Any]:
    scale = (variance.float() + epsilon).rsqrt() * (1 if gain is None else gain)
    offset = (-mean if bias is None else bias - mean) * scale + (0 if shift is None else shift)
    return (weight * scale.view(-1, *[1] * (weight.ndim - 1))).to(weight.dtype), offset.to(weight.dtype)


def _only_user(node: fx.Node, target: Any) -> Any:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target is target else None


def _shape(node: fx.Node) -> list[int]:
    return list(map(example, node.meta[VALUE].shape))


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
