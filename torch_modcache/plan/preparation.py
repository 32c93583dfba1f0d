"""The work on frozen weights that is done once, before their code first runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torch_modcache.plan.graph import Graph, Node, values_in
from torch_modcache.plan.interpreter import Interpreter, call_operator


class Part(NamedTuple):
    """Some of a preparation's outputs, which share no work with the others."""

    preparation: "Preparation"  # it reads from the whole one's weights
    positions: list[int]  # among the whole one's outputs


@dataclass(frozen=True)
class Preparation:
    """Code for frozen weights is called with the arguments that it `keeps`, and then with this graph's outputs."""

    graph: Graph
    reads: list[int]  # positions among the arguments, as in `keeps`
    keeps: list[int]

    def prepare(self, weights: list[torch.Tensor], call: Callable[..., Any] = call_operator) -> list[torch.Tensor]:
        with torch.no_grad():
            pairs = zip(Interpreter(self.graph)(weights, call), self.graph.output_specs, strict=True)
            return [spec.laid_out(tensor, {}) for tensor, spec in pairs]

    @cached_property
    def parts(self) -> list[Part]:
        """Plans for other calls prepare each layer's weights alike, even where they differ in something else."""
        graph, first = self.graph, len(self.graph.inputs)
        groups: dict[int, set[int]] = {}  # for each value that a node makes: all that are joined to it
        for value, node in enumerate(graph.nodes, first):
            joined = {value}.union(*(groups[one] for one in _operands_of(node) if one >= first))
            groups |= dict.fromkeys(joined, joined)
        positions: dict[int, list[int]] = {}
        for position, value in enumerate(graph.outputs):
            positions.setdefault(min(groups.get(value, [value])), []).append(position)
        return [self._part(sorted(groups.get(start, [])), some) for start, some in positions.items()]

    def _part(self, values: list[int], positions: list[int]) -> Part:
        graph, first = self.graph, len(self.graph.inputs)
        nodes, outputs = [graph.nodes[value - first] for value in values], [graph.outputs[n] for n in positions]
        used = [*(one for node in nodes for one in _operands_of(node)), *outputs]
        reads = list(dict.fromkeys(one for one in used if one < first))
        numbers = {value: number for number, value in enumerate([*reads, *values])}
        part = Graph(
            [],
            [graph.inputs[one] for one in reads],
            [_renumbered(node, numbers) for node in nodes],
            [numbers[value] for value in outputs],
            [graph.output_specs[n] for n in positions],
        )
        return Part(Preparation(part, reads, []), positions)

    def to_json(self) -> dict[str, Any]:
        return {"graph": self.graph.to_json(), "reads": self.reads, "keeps": self.keeps}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Preparation":
        return cls(Graph.from_json(data["graph"]), data["reads"], data["keeps"])


def _operands_of(node: Node) -> list[int]:
    return values_in([node.args, list(node.kwargs.values())])


def _renumbered(node: Node, numbers: dict[int, int]) -> Node:
    def argument(old: Any) -> Any:
        if isinstance(old, list):
            return list(map(argument, old))
        return {"value": numbers[old["value"]]} if isinstance(old, dict) and "value" in old else old

    return Node(node.operator, argument(node.args), {name: argument(value) for name, value in node.kwargs.items()})
