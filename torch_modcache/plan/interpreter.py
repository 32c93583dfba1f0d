"""Runs a graph one operator at a time. Back ends also trace this to get the graph in their own form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_modcache.plan.graph import Graph, decode_argument, find_operator, runnable, values_in


def call_operator(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)


class Interpreter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._operators = [find_operator(runnable(node.operator)) for node in graph.nodes]
        last_use = {
            value: position
            for position, node in enumerate(graph.nodes)
            for value in values_in([node.args, list(node.kwargs.values())])
        }
        self._dead_after: list[list[int]] = [[] for _ in graph.nodes]
        for value, position in last_use.items():
            if value not in graph.outputs:
                self._dead_after[position].append(value)

    def __call__(
        self, arguments: Sequence[torch.Tensor], call: Callable[..., Any] = call_operator
    ) -> list[torch.Tensor]:
        if symbols := self.graph.symbols:
            return self.run(arguments[1:], dict(zip(symbols, arguments[0].shape, strict=True)), call)
        return self.run(arguments, {}, call)

    def run(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, Any], call: Callable[..., Any]
    ) -> list[torch.Tensor]:
        graph = self.graph
        values: list[Any] = list(inputs)
        for node, operator, dead in zip(graph.nodes, self._operators, self._dead_after, strict=True):
            kwargs = {name: decode_argument(value, values, sizes) for name, value in node.kwargs.items()}
            values.append(call(operator, decode_argument(node.args, values, sizes), kwargs))
            for value in dead:
                values[value] = None
        return [values[number] for number in graph.outputs]
