"""A plan: the subgraphs of one call in order, and the values that each reads and writes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch_modcache.cache.keys import digest_json
from torch_modcache.plan.expressions import Expression, evaluate
from torch_modcache.plan.graph import MOST_ELEMENTS, Graph, TensorSpec

# The shape and the strides of each tensor in a call.
Layouts = Sequence[tuple[Sequence[int], Sequence[int]]]


class Step(NamedTuple):
    name: str
    graph: str  # digest, a key of Plan.graphs
    home: str  # where the plain model computes it, and the device that its graph names
    devices: list[str]  # in order of preference
    reads: list[int]
    writes: list[int]
    symbols: list[str]  # the plan's name for each symbol of the graph
    eager_reason: str  # why no back end may compile it, or ""

    def own_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The plan's sizes under the names that the graph has for them."""
        return {f"s{number}": sizes[name] for number, name in enumerate(self.symbols)}


class Output(NamedTuple):
    value: int
    view: list[Expression] | None  # shape, strides and offset, if the output is a view of the value


class Backward(NamedTuple):
    """How gradients pass back through one step."""

    step: int  # the position of the step that computes them
    graph: str  # the forward step as it was before it wrote what that step needs
    symbols: list[str]  # of that graph, as are the reads and writes
    reads: list[int]
    writes: list[int]
    tangents: list[tuple[int, int]]  # (what it writes, where its gradient arrives)
    gradients: list[tuple[int, int, list[int]]]  # (what it reads, its gradient, the tangents that reach it)


class Training(NamedTuple):
    first_backward_step: int
    trainable: list[int]  # the inputs and weights that get gradients
    backward: dict[str, Backward]  # by the position of the forward step
    live: list[int]  # the steps that run under torch's own autograd
    differentiable: list[bool]  # for each output


@dataclass(frozen=True)
class Plan:
    """Values are numbered: the call's tensors, the weights, the constants, then what the steps write."""

    inputs: list[TensorSpec]
    weights: list[str]  # where each lives, such as "model.fc.weight"
    constants: list[str]  # digests of tensors that forward builds from Python values
    examples: dict[str, int]  # each symbol's value in the traced call
    conditions: list[Expression]
    graphs: dict[str, Graph]
    steps: list[Step]
    updates: list[tuple[int, int]]  # (target, source): copied once every step has succeeded
    outputs: list[Output]
    numbers: dict[str, Expression]  # non-tensor leaves of the result that depend on sizes, by position
    result_digest: str  # of the rest of the result: its structure and its other leaves
    random: bool
    training: Training | None = None

    @cached_property
    def forward_steps(self) -> list[Step]:
        return self.steps[: self.training.first_backward_step] if self.training else self.steps

    @cached_property
    def has_batch_norm(self) -> bool:
        return any("batch_norm" in node.operator for graph in self.graphs.values() for node in graph.nodes)

    @cached_property
    def value_count(self) -> int:
        return max([self.source_count, *(value + 1 for step in self.forward_steps for value in step.writes)])

    @cached_property
    def digest(self) -> str:
        return digest_json({**self.to_json(), "examples": None})

    @property
    def source_count(self) -> int:
        return len(self.inputs) + len(self.weights) + len(self.constants)

    @cached_property
    def results(self) -> set[int]:
        return {output.value for output in self.outputs} | {source for _, source in self.updates}

    @cached_property
    def dead_after(self) -> list[list[int]]:
        """For each step, the values that nothing needs once it has run."""
        last_use = {value: position for position, step in enumerate(self.forward_steps) for value in step.reads}
        dead: list[list[int]] = [[] for _ in self.steps]
        for value, position in last_use.items():
            if value >= self.source_count and value not in self.results:
                dead[position].append(value)
        return dead

    @cached_property
    def _unchanging(self) -> set[int]:
        changing = {target for target, _ in self.updates}.union(self.training.trainable if self.training else ())
        return set(range(len(self.inputs), self.source_count)) - changing

    def weights_of(self, step: Step) -> dict[int, int]:
        """From a position among the step's reads to the value, for the weights that no call of the plan changes."""
        return {position: value for position, value in enumerate(step.reads) if value in self._unchanging}

    def is_consistent(self) -> bool:
        """Whether every value is written before it is read, and every step fits its graph."""
        known = self.source_count
        for step in self.steps:
            graph = self.graphs[step.graph]
            if not (
                all(value in range(known) for value in step.reads)
                and step.writes == list(range(known, known + len(graph.outputs)))
                and (len(step.reads), len(step.symbols)) == (len(graph.inputs), len(graph.symbols))
                and set(step.symbols) <= self.examples.keys()
                and graph.is_consistent()
            ):
                return False
            known += len(step.writes)
        return all(value in range(known) for value in (*self.results, *(target for target, _ in self.updates)))

    def sizes_for(self, layouts: Layouts) -> dict[str, int] | None:
        """The value of each symbol for a call, or None if the plan does not cover the call."""
        sizes: dict[str, int] = {}
        for spec, (shape, strides) in zip(self.inputs, layouts, strict=True):
            for expected, actual in zip([*spec.shape, *spec.strides], [*shape, *strides], strict=True):
                if isinstance(expected, str):
                    sizes.setdefault(expected, actual)
        fits = all(spec.fits(*layout, sizes) for spec, layout in zip(self.inputs, layouts, strict=True))
        return sizes if fits and self.allows(sizes) else None

    def allows(self, sizes: Mapping[str, int]) -> bool:
        if math.prod(sizes.values()) > MOST_ELEMENTS:
            limited = (step for step in self.steps if not self.graphs[step.graph].empty_carrier)
            if any(math.prod(step.own_sizes(sizes).values()) > MOST_ELEMENTS for step in limited):
                return False
        return hold(self.conditions, sizes)

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {**fields, "graphs": {digest: graph.to_json() for digest, graph in self.graphs.items()}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Plan":
        typed: dict[str, Any] = {
            "inputs": [TensorSpec(*spec) for spec in data["inputs"]],
            "graphs": {digest: Graph.from_json(graph) for digest, graph in data["graphs"].items()},
            "steps": [Step(*step) for step in data["steps"]],
            "updates": [tuple(update) for update in data["updates"]],
            "outputs": [Output(*output) for output in data["outputs"]],
        }
        if data.get("training"):
            training = Training(*data["training"])
            backward = {position: Backward(*one) for position, one in training.backward.items()}
            typed["training"] = training._replace(backward=backward)
        return cls(**{**data, **typed})


def hold(conditions: Sequence[Expression], sizes: Mapping[str, int]) -> bool:
    try:
        return all(evaluate(condition, sizes) for condition in conditions)
    except ZeroDivisionError:
        return False
