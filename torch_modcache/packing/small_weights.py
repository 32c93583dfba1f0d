"""Takes the rounding of lowered weights out of a plan, so that a packed model holds only their small form."""

import dataclasses
from typing import Any, NamedTuple

import torch

from torch_modcache.guards.stream import tensor_digest
from torch_modcache.passes.rewriting import Rewriter
from torch_modcache.plan.graph import Graph, Lowered, TensorSpec
from torch_modcache.plan.interpreter import Interpreter, call_operator
from torch_modcache.plan.plan import Plan


class _Cut(NamedTuple):
    rest: Graph  # which takes the inputs that it still needs, and then the small weights
    kept: list[int]  # positions among the old inputs
    small: list[torch.Tensor]


class _Made(NamedTuple):
    weights: list[torch.Tensor]  # kept, since their ids are in the key
    small: list[torch.Tensor]


class SmallWeights:
    """Equal ones are stored once, whichever plans and layers use them."""

    def __init__(self) -> None:
        self._known: dict[str, torch.Tensor] = {}
        self._made: dict[tuple[Any, ...], _Made] = {}

    def stored_in(self, plan: Plan, state: list[torch.Tensor]) -> tuple[Plan, list[torch.Tensor]]:
        if not any(graph.lowered for graph in plan.graphs.values()):
            return plan, state
        first = len(plan.inputs)
        sources = dict(enumerate(state, first))
        cuts = [
            self._cut(plan.graphs[one.graph], [sources.get(value) for value in one.reads]) for one in plan.subgraphs
        ]
        kept = [[subgraph.reads[n] for n in cut.kept] for subgraph, cut in zip(plan.subgraphs, cuts, strict=True)]
        used = {*(value for reads in kept for value in reads), *plan.results, *(target for target, _ in plan.updates)}
        staying = sorted(used & sources.keys())
        small = list({id(tensor): tensor for cut in cuts for tensor in cut.small}.values())
        new_state = [*(sources[value] for value in staying), *small]

        numbers = {value: value for value in range(first)} | {value: n for n, value in enumerate(staying, first)}
        numbers |= {value: value + len(new_state) - len(state) for value in range(plan.source_count, plan.value_count)}
        of_small = {id(tensor): number for number, tensor in enumerate(small, first + len(staying))}
        subgraphs = [
            subgraph._replace(
                graph=cut.rest.digest,
                reads=[*(numbers[value] for value in reads), *(of_small[id(tensor)] for tensor in cut.small)],
                writes=[numbers[value] for value in subgraph.writes],
            )
            for subgraph, cut, reads in zip(plan.subgraphs, cuts, kept, strict=True)
        ]
        return dataclasses.replace(
            plan,
            weights=[f"weight {number}" for number in range(len(new_state))],
            constants=[],
            graphs={cut.rest.digest: cut.rest for cut in cuts},
            subgraphs=subgraphs,
            updates=[(numbers[target], numbers[source]) for target, source in plan.updates],
            outputs=[output._replace(value=numbers[output.value]) for output in plan.outputs],
        ), new_state

    def _cut(self, graph: Graph, weights: list[Any]) -> _Cut:
        """`weights` has None for the graph's other inputs."""
        values = [value for mark in graph.lowered for value in (mark.numbers, mark.scales) if value is not None]
        rounding, read, _ = _part_of(graph, values, [])
        small = self._rounded(rounding, [weights[position] for position in read])
        rest, kept, numbers = _part_of(graph, graph.outputs, list(zip(values, map(TensorSpec.of, small), strict=True)))
        marks = [
            Lowered(mark.precision, numbers[mark.numbers], *(numbers.get(value) for value in mark[2:]))
            for mark in graph.lowered
        ]
        return _Cut(dataclasses.replace(rest, lowered=tuple(marks)), kept, small)

    def _rounded(self, rounding: Graph, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        """The plans of a generator round the same weights in the same way."""
        key = repr([rounding.nodes, rounding.outputs]), *map(id, weights)
        if key not in self._made:
            with torch.no_grad():
                made = Interpreter(rounding).run(weights, {}, call_operator)
            self._made[key] = _Made(weights, [self._known.setdefault(tensor_digest(one), one) for one in made])
        return self._made[key].small


def _part_of(
    graph: Graph, outputs: list[int], given: list[tuple[int, TensorSpec]]
) -> tuple[Graph, list[int], dict[Any, int]]:
    """What it takes to compute the outputs, if the `given` values are further inputs.

    Also returns the positions of the old inputs that this needs, and each value's new number.
    """
    needed, stops = set(outputs), {value for value, _ in given}
    numbered = list(enumerate(graph.nodes, len(graph.inputs)))
    for value, node in reversed(numbered):
        if value in needed and value not in stops:
            needed.update(node.operands())
    read = [position for position in range(len(graph.inputs)) if position in needed]
    inputs = [*((position, graph.inputs[position]) for position in read), *given]
    numbers = {value: number for number, (value, _) in enumerate(inputs)}
    rewriter = Rewriter(dataclasses.replace(graph, outputs=outputs), [spec for _, spec in inputs], numbers)
    for value, node in numbered:
        if value in needed and value not in stops:
            numbers[value] = rewriter.add(rewriter.copy_of(node))
    return rewriter.finished([]), read, numbers
