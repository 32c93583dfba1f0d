"""Cuts a run of fx nodes out as a graph of its own."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from torch_modcache.plan.graph import Graph, Node, TensorSpec, encode_argument, operator_name
from torch_modcache.plan.operators import is_dense, is_removable, is_view
from torch_modcache.plan.traced import VALUE, Traced


@dataclass
class Piece:
    graph: Graph
    reads: list[fx.Node]
    writes: list[fx.Node]
    symbols: list[str]


class Cutter:
    def __init__(self, traced: Traced, repeats_all_views: bool = False) -> None:
        self._traced = traced
        self._results = {node for node, _ in traced.outputs} | {source for _, source in traced.updates}
        for node in reversed(traced.graph.nodes):
            if node.op == "call_function" and not node.users and node not in self._results and is_removable(node):
                traced.graph.erase_node(node)
        # A view costs nothing, so each piece repeats the ones that it needs. Weights then arrive whole,
        # and what passes between pieces is dense.
        self._repeated: set[fx.Node] = set()
        for node in traced.graph.nodes:
            if node.op == "call_function" and is_view(node) and node not in self._results:
                base, value = node.all_input_nodes[0], node.meta[VALUE]
                awkward = not isinstance(value, torch.Tensor) or not is_dense(value)
                if repeats_all_views or awkward or base.op == "placeholder" or base in self._repeated:
                    self._repeated.add(node)
        self.nodes = [node for node in traced.graph.nodes if node.op == "call_function" and node not in self._repeated]

    def cut(self, members: Sequence[fx.Node], results_only: bool = False) -> Piece:
        """Values and symbols are numbered by first use, so that equal blocks give equal graphs."""
        inside = set(members)
        body: dict[fx.Node, None] = {}
        reads: dict[fx.Node, None] = {}

        def include(node: fx.Node) -> None:
            for source in node.all_input_nodes:
                if source in self._repeated and source not in body:
                    include(source)
                elif source not in body:
                    reads[source] = None
            body[node] = None

        for node in members:
            include(node)
        writes = [node for node in members if node in self._results or self._used_outside(node, inside)]
        writes = [node for node in writes if node in self._results or not results_only]
        numbers = {node: number for number, node in enumerate([*reads, *body])}
        symbols: dict[str, str] = {}

        def rename(name: str) -> str:
            return symbols.setdefault(self._traced.world.name_of(name), f"s{len(symbols)}")

        inputs = [TensorSpec.of(node.meta[VALUE], rename) for node in reads]
        nodes = [
            Node(
                operator_name(node.target),
                encode_argument(node.args, numbers.__getitem__, rename),
                {name: encode_argument(value, numbers.__getitem__, rename) for name, value in node.kwargs.items()},
            )
            for node in body
        ]
        output_specs = [TensorSpec.of(node.meta[VALUE], rename) for node in writes]
        graph = Graph(list(symbols.values()), inputs, nodes, [numbers[node] for node in writes], output_specs)
        return Piece(graph, list(reads), writes, list(symbols))

    def _used_outside(self, node: fx.Node, inside: Collection[fx.Node]) -> bool:
        return any(
            self._used_outside(user, inside) if user in self._repeated else user not in inside for user in node.users
        )
