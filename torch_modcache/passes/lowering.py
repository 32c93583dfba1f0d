"""Finds the layers of a plan whose weights can be lowered, and rewrites its graphs to round those weights.

A lowered graph has only torch's own operators, so every back end and the C++ loader can run it.
"""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.operators.quantizing import INT4_GROUP, Weight
from torch_modcache.passes.rewriting import Rewriter, Transcript
from torch_modcache.plan.graph import Graph, Lowered, Node, decode_argument, find_operator
from torch_modcache.plan.plan import Plan, Subgraph

_SMALLEST_TABLE = 4096  # elements. Smaller ones, such as those of relative positions, save nothing.
_DEEPEST_INT8 = 2**16  # products in one sum, beyond which 32 bits could overflow


class Role(enum.Enum):
    LINEAR = enum.auto()
    CONVOLUTION = enum.auto()
    EMBEDDING = enum.auto()


class Operands(NamedTuple):
    """Positions among an operator's arguments."""

    role: Role
    x: int
    weight: int


_OPERANDS = {
    "aten.mm.default": Operands(Role.LINEAR, 0, 1),
    "aten.addmm.default": Operands(Role.LINEAR, 1, 2),
    "aten.convolution.default": Operands(Role.CONVOLUTION, 0, 1),
    "aten.embedding.default": Operands(Role.EMBEDDING, 1, 0),
}


class Site(NamedTuple):
    """One use of a weight."""

    path: str  # of the weight, as in `Plan.weights`
    position: int  # of the node in its graph
    operands: Operands
    weight: torch.Tensor  # as the operator gets it, without data

    def nearest(self, precision: str | None) -> str | None:
        """The precision that it can have in place of this one. None leaves it as it is."""
        role, depth = self.operands.role, by_feature(self.weight, self.operands.role)[0].numel()
        if precision == "bf16":
            return precision if self.weight.element_size() > 2 else None
        if precision == "int4" and role is Role.LINEAR and depth % INT4_GROUP == 0:
            return precision
        if precision == "int8" and role is not Role.EMBEDDING and depth <= _DEEPEST_INT8:
            return precision
        return precision and "int8 weights"


def by_feature(weight: torch.Tensor, role: Role) -> torch.Tensor:
    """A product takes its weight transposed. This turns it round, in either direction."""
    return weight.t() if role is Role.LINEAR else weight


def sites_in(plan: Plan, subgraph: Subgraph) -> Iterator[Site]:
    graph, first = plan.graphs[subgraph.graph], len(plan.inputs)
    frozen = {n: value for n, value in plan.weights_of(subgraph).items() if value - first < len(plan.weights)}
    paths = {position: plan.weights[value - first] for position, value in frozen.items()}
    made: Any = {position: _without_data(graph.inputs[position]) for position in paths}
    for position, node in enumerate(() if subgraph.eager_reason else graph.nodes):
        number, used = len(graph.inputs) + position, node.operands()
        operands = _OPERANDS.get(node.operator)
        is_lookup = operands and operands.role is Role.EMBEDDING  # even of fixed rows, as of positions
        if used and all(value in made for value in used) and not is_lookup:
            if (result := _result_without_data(node, made)) is not None:
                made[number], paths[number] = result, paths[max(used, key=lambda value: _size_of(made[value]))]
        elif operands:
            value = node.args[operands.weight]["value"]
            if value in made and _can_be_lowered(node, operands.role, made[value]):
                yield Site(paths[value], position, operands, made[value])


def _without_data(spec: Any) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype), device="meta")


def _size_of(value: Any) -> int:
    return value.numel() if isinstance(value, torch.Tensor) else 0


def _result_without_data(node: Node, values: Any) -> Any:
    try:
        kwargs = {name: decode_argument(value, values, {}) for name, value in node.kwargs.items() if name != "device"}
        result = find_operator(node.operator)(*decode_argument(node.args, values, {}), **kwargs)
    except (KeyError, RuntimeError):  # it depends on a size or on values, so it is no weight
        return None
    return result if isinstance(result, torch.Tensor | list | tuple) else None


def _can_be_lowered(node: Node, role: Role, weight: torch.Tensor) -> bool:
    if not (weight.is_floating_point() and weight.numel()) or weight.element_size() == 1:
        return False
    if role is Role.CONVOLUTION:
        dilation, transposed, _, groups = node.args[5:]
        return weight.ndim <= 4 and groups == 1 and set(dilation) == {1} and not transposed
    return weight.numel() >= _SMALLEST_TABLE if role is Role.EMBEDDING else not node.kwargs


def lowered(plan: Plan, precisions: Mapping[str, str | None]) -> Plan:
    """`precisions` are by the weights' paths."""
    graphs, subgraphs, known = {}, [], dict[Any, Graph]()
    for subgraph in plan.subgraphs:
        choices = [(site, site.nearest(precisions.get(site.path))) for site in sites_in(plan, subgraph)]
        chosen = {site.position: (site, precision) for site, precision in choices if precision}
        key = (subgraph.graph, *((position, precision) for position, (_, precision) in chosen.items()))
        graph = known[key] = known.get(key) or _lowered_graph(plan.graphs[subgraph.graph], chosen)
        graphs[graph.digest] = graph
        subgraphs.append(subgraph._replace(graph=graph.digest))
    return dataclasses.replace(plan, graphs=graphs, subgraphs=subgraphs)


def _lowered_graph(graph: Graph, chosen: Mapping[int, tuple[Site, str]]) -> Graph:
    rewriter, marks = Rewriter(graph, graph.inputs, {n: n for n in range(len(graph.inputs))}), []
    for position, old in enumerate(graph.nodes):
        node = rewriter.copy_of(old)
        if position in chosen:
            value, mark = _add_lowered(rewriter, node, *chosen[position])
            marks.append(mark)
        else:
            value = rewriter.add(node)
        rewriter.numbers[len(graph.inputs) + position] = value
    return rewriter.finished(marks)


def _add_lowered(rewriter: Rewriter, node: Node, site: Site, precision: str) -> tuple[int, Lowered]:
    role, _, place = site.operands
    transcript, dtype = Transcript(rewriter.add), site.weight.dtype

    def add_with(weight: torch.Tensor) -> int:
        args = [*node.args[:place], {"value": transcript.value_of(weight)}, *node.args[place + 1 :]]
        return rewriter.add(node._replace(args=args))

    def looked_up(table: Any) -> Any:
        return None if table is None else transcript.note(table, add_with(table))  # rows are widened as a table is

    with internals.no_modes(), transcript:
        weight = Weight.of(by_feature(transcript.note(site.weight, node.args[place]["value"]), role), precision)
        numbers, scales = (None if one is None else transcript.value_of(one) for one in weight[1:])
        assert numbers is not None
        if role is Role.EMBEDDING:
            rows = Weight(precision, looked_up(weight.numbers), looked_up(weight.scales))
            return transcript.value_of(rows.widened(dtype)), Lowered(precision, numbers, scales, None)
        widened = weight.widened(dtype)
        return add_with(by_feature(widened, role)), Lowered(precision, numbers, scales, transcript.value_of(widened))
