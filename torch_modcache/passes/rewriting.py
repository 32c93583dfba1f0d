"""Builds a changed copy of a graph, node by node."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.plan.graph import Graph, Lowered, Node, TensorSpec, encode_argument, operator_name


class Rewriter:
    def __init__(self, graph: Graph, inputs: list[TensorSpec], numbers: dict[int, int]) -> None:
        """`numbers` says which of the new `inputs` stands for a value of the old graph."""
        self._graph, self._inputs, self.numbers = graph, inputs, numbers
        self._nodes: list[Node] = []

    def renumbered(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self.renumbered, argument))
        is_value = isinstance(argument, dict) and "value" in argument
        return {"value": self.numbers[argument["value"]]} if is_value else argument

    def copy_of(self, node: Node) -> Node:
        kwargs = {name: self.renumbered(value) for name, value in node.kwargs.items()}
        return Node(node.operator, self.renumbered(node.args), kwargs)

    def add(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._inputs) + len(self._nodes) - 1

    def finished(self, lowered: list[Lowered]) -> Graph:
        outputs = [self.numbers[value] for value in self._graph.outputs]
        return dataclasses.replace(
            self._graph, inputs=self._inputs, nodes=self._nodes, outputs=outputs, lowered=tuple(lowered)
        )


class Transcript(internals.WithoutDynamo, internals.TorchDispatchMode):
    """Adds a node for each operator that runs under it, on tensors without data."""

    def __init__(self, add: Callable[[Node], int]) -> None:
        super().__init__()
        self._add = add
        self._known: dict[int, tuple[int, torch.Tensor]] = {}  # by id, with the tensor so that no id is used twice

    def note(self, tensor: torch.Tensor, value: int) -> torch.Tensor:
        self._known[id(tensor)] = value, tensor
        return tensor

    def value_of(self, tensor: torch.Tensor) -> int:
        return self._known[id(tensor)][0]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def encoded(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return list(map(encoded, argument))
            if isinstance(argument, torch.Tensor):
                return {"value": self.value_of(argument)}
            return encode_argument(argument, _no_nodes, str)

        node = Node(operator_name(func), encoded(args), {name: encoded(one) for name, one in (kwargs or {}).items()})
        return self.note(func(*args, **(kwargs or {})), self._add(node))


def _no_nodes(node: fx.Node) -> int:
    raise TypeError(node)
