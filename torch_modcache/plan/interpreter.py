"""Runs a graph one operator at a time. Back ends also trace this to get the graph in their own form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_modcache.plan.graph import Graph, decode_argument, find_operator, runnable


def call_operator(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)


class Interpreter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._operators = [find_operator(runnable(node.operator)) for node in graph.nodes]
        self._output_positions: dict[int, list[int]] = {}
        for position, value in enumerate(graph.outputs):
            self._output_positions.setdefault(value, []).append(position)
        last_use = {len(graph.inputs) + position: position for position in range(len(graph.nodes))}
        for position, node in enumerate(graph.nodes):
            last_use |= dict.fromkeys(node.operands(), position)
        self._dead_after: list[list[int]] = [[] for _ in graph.nodes]
        for value, position in last_use.items():
            self._dead_after[position].append(value)

    def __call__(
        self, arguments: Sequence[torch.Tensor], call: Callable[..., Any] = call_operator
    ) -> list[torch.Tensor]:
        return self.run(arguments[bool(self.graph.symbols) :], self.graph.sizes_in(arguments), call)

    def run(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, Any], call: Callable[..., Any]
    ) -> list[torch.Tensor]:
        outputs = dict(self._outputs(inputs, sizes, call))
        return [outputs[position] for position in range(len(outputs))]

    def stream(self, arguments: Sequence[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
        """Gives each output with its position as soon as it is made, and keeps it no longer than the graph needs it."""
        return self._outputs(arguments[bool(self.graph.symbols) :], self.graph.sizes_in(arguments), call_operator)

    def _outputs(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, Any], call: Callable[..., Any]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        values: list[Any] = list(inputs)
        yield from (
            (position, values[value]) for position, value in enumerate(self.graph.outputs) if value < len(inputs)
        )
        for node, operator, dead in zip(self.graph.nodes, self._operators, self._dead_after, strict=True):
            kwargs = {name: decode_argument(value, values, sizes) for name, value in node.kwargs.items()}
            values.append(call(operator, decode_argument(node.args, values, sizes), kwargs))
            for position in self._output_positions.get(len(values) - 1, ()):
                yield position, values[-1]
            for value in dead:
                values[value] = None
