"""Fixes the ints that a plan takes as sizes, for a packed model, whose format knows only the sizes of tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch_modcache.plan.expressions import renamed
from torch_modcache.plan.graph import Graph, Node
from torch_modcache.plan.plan import Plan


def with_fixed_numbers(plan: Plan, count: int, sizes: Mapping[str, int]) -> Plan:
    """The last `count` inputs carry the ints. They become the first weights, so that no value changes its number."""
    inputs, carriers = plan.inputs[:-count], plan.inputs[-count:]
    fixed = {size: sizes[size] for spec in carriers for size in spec.shape if isinstance(size, str)}
    names: dict[str, Any] = {name: fixed.get(name, name) for name in plan.examples}
    graphs, subgraphs = {}, []
    for subgraph in plan.subgraphs:
        kept = [name for name in subgraph.symbols if name not in fixed]
        values = (fixed[name] if name in fixed else f"s{kept.index(name)}" for name in subgraph.symbols)
        graph = plan.graphs[subgraph.graph]
        graph = _substituted(graph, dict(zip(graph.symbols, values, strict=True)))
        graphs[graph.digest] = graph
        subgraphs.append(subgraph._replace(graph=graph.digest, symbols=kept))
    return dataclasses.replace(
        plan,
        inputs=[spec.renamed(names) for spec in inputs],
        weights=[*(f"number {position}" for position in range(count)), *plan.weights],
        examples={name: sizes[name] for name in plan.examples if name not in fixed},
        conditions=[renamed(condition, names) for condition in plan.conditions],
        graphs=graphs,
        subgraphs=subgraphs,
        outputs=[output._replace(view=output.view and _view(output.view, names)) for output in plan.outputs],
        numbers={position: renamed(number, names) for position, number in plan.numbers.items()},
        arithmetic=None,
    )


def _view(view: list[Any], names: Mapping[str, Any]) -> list[Any]:
    shape, strides, offset = view
    return [*([renamed(number, names) for number in part] for part in (shape, strides)), renamed(offset, names)]


def _substituted(graph: Graph, names: Mapping[str, Any]) -> Graph:
    def argument(old: Any) -> Any:
        if isinstance(old, list):
            return list(map(argument, old))
        if isinstance(old, dict) and "size" in old:
            size = renamed(old["size"], names)
            return {"size": size} if isinstance(size, str | list) else size
        return old

    nodes = [
        Node(node.operator, argument(node.args), {name: argument(value) for name, value in node.kwargs.items()})
        for node in graph.nodes
    ]
    inputs, outputs = ([spec.renamed(names) for spec in specs] for specs in (graph.inputs, graph.output_specs))
    symbols = [name for name in names.values() if isinstance(name, str)]
    changed: dict[str, Any] = {"symbols": symbols, "inputs": inputs, "nodes": nodes, "output_specs": outputs}
    return dataclasses.replace(graph, **changed, empty_carrier=graph.empty_carrier and bool(symbols))
