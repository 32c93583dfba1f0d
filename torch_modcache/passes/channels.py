"""Keeps images channels-last where they pass from one convolutional subgraph to the next."""

import dataclasses
import math

import torch

from torch_modcache.operators.families import TAKE_STRIDES
from torch_modcache.plan.graph import Graph, TensorSpec
from torch_modcache.plan.plan import Plan


def carry_layouts(plan: Plan) -> Plan:
    """A graph means the same for inputs of any layout, so only the strides that it declares change."""
    flexible = {digest for digest, graph in plan.graphs.items() if prefers_channels_last(graph)}
    rigid = [subgraph for subgraph in plan.subgraphs if subgraph.graph not in flexible or subgraph.eager_reason]
    carried = {
        value
        for subgraph in plan.subgraphs
        for value, spec in zip(subgraph.writes, plan.graphs[subgraph.graph].output_specs, strict=True)
        if len(spec.shape) == 4 and getattr(torch, spec.dtype).is_floating_point
    }
    carried -= plan.results | {value for subgraph in rigid for value in (*subgraph.reads, *subgraph.writes)}
    if not carried:
        return plan

    def specs(values: list[int], old: list[TensorSpec]) -> list[TensorSpec]:
        return [_channels_last(spec) if value in carried else spec for value, spec in zip(values, old, strict=True)]

    graphs, subgraphs = {}, []
    for subgraph in plan.subgraphs:
        old = plan.graphs[subgraph.graph]
        new = dataclasses.replace(
            old, inputs=specs(subgraph.reads, old.inputs), output_specs=specs(subgraph.writes, old.output_specs)
        )
        graphs[new.digest] = new
        subgraphs.append(subgraph._replace(graph=new.digest))
    return dataclasses.replace(plan, graphs=graphs, subgraphs=subgraphs)


def prefers_channels_last(graph: Graph) -> bool:
    has_convolution = any(node.operator == "aten.convolution.default" for node in graph.nodes)
    return has_convolution and not graph.has_any_of(TAKE_STRIDES)


def _channels_last(spec: TensorSpec) -> TensorSpec:
    _, channels, height, width = spec.shape
    products = [(height, width, channels), (1,), (width, channels), (channels,)]
    return spec._replace(
        strides=[math.prod(one) if all(type(n) is int for n in one) else ["*", 1, *one] for one in products]
    )
