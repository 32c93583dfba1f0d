"""The work on frozen weights that is done once, before their code first runs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torch_modcache.plan.graph import Graph, Node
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
        joined_to = list(range(first + len(graph.nodes)))  # each value leads to the one that stands for its group

        def group_of(value: int) -> int:
            while joined_to[value] != value:
                joined_to[value] = joined_to[joined_to[value]]
                value = joined_to[value]
            return value

        for value, node in enumerate(graph.nodes, first):
            for operand in node.operands():
                if operand >= first:
                    joined_to[group_of(operand)] = value
        values, positions = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for value in range(first, len(joined_to)):
            values[group_of(value)].append(value)
        for position, value in enumerate(graph.outputs):
            positions[group_of(value)].append(position)
        return [self._part(values[group], some) for group, some in positions.items()]

    def _part(self, values: list[int], positions: list[int]) -> Part:
        graph, first = self.graph, len(self.graph.inputs)
        nodes, outputs = [graph.nodes[value - first] for value in values], [graph.outputs[n] for n in positions]
        used = [*(one for node in nodes for one in node.operands()), *outputs]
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


def _renumbered(node: Node, numbers: dict[int, int]) -> Node:
    def argument(old: Any) -> Any:
        if isinstance(old, list):
            return list(map(argument, old))
        return {"value": numbers[old["value"]]} if isinstance(old, dict) and "value" in old else old

    return Node(node.operator, argument(node.args), {name: argument(value) for name, value in node.kwargs.items()})
