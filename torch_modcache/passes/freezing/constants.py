"""Finds the nodes that depend only on frozen weights, and splits them off as a graph of their own."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import fx

from torch_modcache.passes.operators import is_view
from torch_modcache.plan.graph import Graph, Node, TensorSpec, encode_argument, operator_name
from torch_modcache.plan.preparation import Preparation
from torch_modcache.symbolic.traced import IS_SIZED_BY_CALL, VALUE


class Separation(NamedTuple):
    preparation: Preparation
    inputs: list[fx.Node]  # of the rest: the arguments that it keeps, then the prepared values


def constants_of(graph: fx.Graph, frozen: Collection[int]) -> set[fx.Node]:
    """`frozen` has positions among the graph's arguments."""
    constant = {node for position, node in enumerate(graph.find_nodes(op="placeholder")) if position in frozen}
    # The caller may change an output, so each call must make its own.
    outputs = list(graph.output_node().all_input_nodes)
    for node in outputs:
        if node.op == "call_function" and (is_view(node) or node.target is operator.getitem):
            outputs += node.all_input_nodes[:1]
    for node in graph.nodes:
        is_portable = node.target is operator.getitem or getattr(node.target, "namespace", "") in ("aten", "modcache")
        is_fixed = node.all_input_nodes and constant.issuperset(node.all_input_nodes)
        if is_portable and is_fixed and not node.meta.get(IS_SIZED_BY_CALL) and node not in outputs:
            constant.add(node)
    return constant


def constants_first(graph: fx.Graph, frozen: Collection[int]) -> set[fx.Node]:
    """Also moves them to the start, so that a merged layer finds every weight ready."""
    graph.eliminate_dead_code()
    constant = constants_of(graph, frozen)
    start = next(node for node in graph.nodes if node.op != "placeholder" and node not in constant)
    for node in [node for node in graph.nodes if node in constant and node.op != "placeholder"]:
        start.prepend(node)
    return constant


def separated(graph: fx.Graph, frozen: Collection[int]) -> Separation:
    graph.eliminate_dead_code()
    sources, constant = graph.find_nodes(op="placeholder"), constants_of(graph, frozen)
    for node in reversed(graph.nodes):  # a view costs nothing to take again
        if node in constant and node.op != "placeholder" and is_view(node) and not constant.issuperset(node.users):
            constant.remove(node)
    once = [node for node in graph.nodes if node in constant and node.op != "placeholder"]
    prepared = [node for node in once if not constant.issuperset(node.users)]
    body = _nodes_between(graph, sources, prepared)  # which may have some of those views too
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
        Node(operator_name(node.target), encoded(node.args), {name: encoded(one) for name, one in node.kwargs.items()})
        for node in body
    ]
    inputs = [TensorSpec.of(sources[position].meta[VALUE]) for position in reads]
    specs = [TensorSpec.of(node.meta[VALUE]) for node in prepared]
    preparing = Graph([], inputs, nodes, [numbers[node] for node in prepared], specs)
    return Separation(Preparation(preparing, reads, keeps), [*(sources[position] for position in keeps), *prepared])


def needed_nodes(graph: fx.Graph, inputs: Collection[fx.Node]) -> list[fx.Node]:
    """In order, all that lies between the `inputs` and the graph's results."""
    return _nodes_between(graph, inputs, graph.output_node().all_input_nodes)


def _nodes_between(graph: fx.Graph, inputs: Collection[fx.Node], ends: Collection[fx.Node]) -> list[fx.Node]:
    needed, given = set(ends), set(inputs)
    for node in reversed(graph.nodes):
        if node in needed and node not in given:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed and node not in given]
