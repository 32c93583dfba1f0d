"""Cuts a run of fx nodes out as a graph of its own."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from torch_modcache.passes.operators import is_dense, is_removable, is_view
from torch_modcache.plan.graph import Graph, Node, TensorSpec, encode_argument, operator_name
from torch_modcache.symbolic.traced import VALUE, Traced

# From this product of its sizes on, a graph gets a size carrier that cannot overflow.
_NEARLY_OVERFLOWING = 2**48


@dataclass
class TracedSubgraph:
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
        # A view costs nothing, so each subgraph repeats the ones that it needs. Weights then arrive whole,
        # and what passes between subgraphs is dense.
        self._repeated: set[fx.Node] = set()
        for node in traced.graph.nodes:
            if node.op == "call_function" and is_view(node) and node not in self._results:
                base, value = node.all_input_nodes[0], node.meta[VALUE]
                awkward = not isinstance(value, torch.Tensor) or not is_dense(value)
                if repeats_all_views or awkward or base.op == "placeholder" or base in self._repeated:
                    self._repeated.add(node)
        self.nodes = [node for node in traced.graph.nodes if node.op == "call_function" and node not in self._repeated]

    def cut(self, members: Sequence[fx.Node], results_only: bool = False) -> TracedSubgraph:
        """Values and symbols are numbered by first use, so that equal blocks give equal graphs."""
        inside = set(members)
        body: dict[fx.Node, None] = {}
        reads: dict[fx.Node, None] = {}

        # Depth first, without recursion: a chain of views can be of any length.
        for member in members:
            path = [(member, iter(member.all_input_nodes))]
            while path:
                node, sources = path[-1]
                source = next((source for source in sources if source not in body), None)
                if source is None:
                    body[node] = None
                    path.pop()
                elif source in self._repeated:
                    path.append((source, iter(source.all_input_nodes)))
                else:
                    reads[source] = None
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
        elements = math.prod(self._traced.world.examples[name] for name in symbols)
        outputs = [numbers[node] for node in writes]
        graph = Graph(
            list(symbols.values()),
            inputs,
            nodes,
            outputs,
            output_specs,
            empty_carrier=elements > _NEARLY_OVERFLOWING,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return TracedSubgraph(graph, list(reads), writes, list(symbols))

    def _used_outside(self, node: fx.Node, inside: Collection[fx.Node]) -> bool:
        users = list(node.users)
        for user in users:
            if user in self._repeated:
                users.extend(user.users)
            elif user not in inside:
                return True
        return False
