"""A plan: the subgraphs of one call in order, and the values that each reads and writes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch_modcache.digests import digest_json
from torch_modcache.operators.families import BATCH_NORMS
from torch_modcache.plan.expressions import Expression, evaluate, symbols_in
from torch_modcache.plan.graph import MOST_ELEMENTS, Graph, TensorSpec

# The shape and the strides of a tensor, and of each in a call.
Layout = tuple[Sequence[int], Sequence[int]]
Layouts = Sequence[Layout]
_STORED_NAMES = {"subgraphs": "steps"}  # the format of packed models fixes these


class Subgraph(NamedTuple):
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


class Append(NamedTuple):
    """A result that is an input with further rows. The plan's output holds only those rows."""

    output: int  # these two are positions
    input: int
    dim: int
    length: Expression  # of the result, which may have lost its first rows


class Backward(NamedTuple):
    """How gradients pass back through one subgraph."""

    subgraph: int  # the position of the subgraph that computes them
    graph: str  # the forward subgraph as it was before it wrote what that subgraph needs
    symbols: list[str]  # of that graph, as are the reads and writes
    reads: list[int]
    writes: list[int]
    tangents: list[tuple[int, int]]  # (what it writes, where its gradient arrives)
    gradients: list[tuple[int, int, list[int]]]  # (what it reads, its gradient, the tangents that reach it)


class Training(NamedTuple):
    first_backward: int
    trainable: list[int]  # the inputs and weights that get gradients
    backward: dict[str, Backward]  # by the position of the forward subgraph
    live: list[int]  # the subgraphs that run under torch's own autograd
    differentiable: list[bool]  # for each output


@dataclass(frozen=True)
class Plan:
    """Values are numbered: the call's tensors, the weights, the constants, then what the subgraphs write."""

    inputs: list[TensorSpec]
    weights: list[str]  # where each lives, such as "model.fc.weight"
    constants: list[str]  # digests of tensors that forward builds from Python values
    examples: dict[str, int]  # each symbol's value in the traced call
    conditions: list[Expression]
    graphs: dict[str, Graph]
    subgraphs: list[Subgraph]
    updates: list[tuple[int, int]]  # (target, source): copied once every subgraph has succeeded
    outputs: list[Output]
    numbers: dict[str, Expression]  # non-tensor leaves of the result that depend on sizes, by position
    result_digest: str  # of the rest of the result: its structure and its other leaves
    random: bool
    training: Training | None = None
    arithmetic: list[Expression] | None = None  # the operations of each forward subgraph. Packed models lack it.
    appends: Sequence[Append] = ()

    @cached_property
    def forward_subgraphs(self) -> list[Subgraph]:
        return self.subgraphs[: self.training.first_backward] if self.training else self.subgraphs

    @cached_property
    def has_batch_norm(self) -> bool:
        return any(graph.has_any_of(BATCH_NORMS) for graph in self.graphs.values())

    @cached_property
    def value_count(self) -> int:
        return max(
            [self.source_count, *(value + 1 for subgraph in self.forward_subgraphs for value in subgraph.writes)]
        )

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
    def output_values(self) -> list[int]:
        return [output.value for output in self.outputs]

    @cached_property
    def outputs_that_are_views(self) -> list[int]:
        return [position for position, output in enumerate(self.outputs) if output.view]

    @cached_property
    def fresh_results(self) -> list[int]:
        """The values that subgraphs make and the caller gets."""
        rows = {self.outputs[append.output].value for append in self.appends}
        return sorted({output.value for output in self.outputs if output.value >= self.source_count} - rows)

    @cached_property
    def dead_after(self) -> list[list[int]]:
        """For each subgraph, the values that nothing needs once it has run."""
        last_use = {
            value: position for position, subgraph in enumerate(self.forward_subgraphs) for value in subgraph.reads
        }
        dead: list[list[int]] = [[] for _ in self.subgraphs]
        for value, position in last_use.items():
            if value >= self.source_count and value not in self.results:
                dead[position].append(value)
        return dead

    @cached_property
    def _unchanging(self) -> set[int]:
        changing = {target for target, _ in self.updates}.union(self.training.trainable if self.training else ())
        return set(range(len(self.inputs), self.source_count)) - changing

    def weights_of(self, subgraph: Subgraph) -> dict[int, int]:
        """From a position among the subgraph's reads to the value, for the weights that no call of the plan changes."""
        return {position: value for position, value in enumerate(subgraph.reads) if value in self._unchanging}

    def is_consistent(self) -> bool:
        """Whether every value is written before it is read, and every subgraph fits its graph."""
        known = self.source_count
        for subgraph in self.subgraphs:
            graph = self.graphs[subgraph.graph]
            if not (
                all(value in range(known) for value in subgraph.reads)
                and subgraph.writes == list(range(known, known + len(graph.outputs)))
                and (len(subgraph.reads), len(subgraph.symbols)) == (len(graph.inputs), len(graph.symbols))
                and set(subgraph.symbols) <= self.examples.keys()
                and graph.is_consistent()
            ):
                return False
            known += len(subgraph.writes)
        for output, source, dim, _ in self.appends:
            is_known = output in range(len(self.outputs)) and source in range(len(self.inputs))
            if not (is_known and dim in range(len(self.inputs[source].shape))):
                return False
        return all(value in range(known) for value in (*self.results, *(target for target, _ in self.updates)))

    def sizes_for(self, layouts: Layouts) -> dict[str, int] | None:
        """The value of each symbol for a call, or None if the plan does not cover the call."""
        # The many tensors of a key/value cache are alike, and are looked at once.
        if len(layouts) == len(self.inputs) and tuple(map(layouts.__getitem__, self._first_alike)) == layouts:
            distinct = {(position, layouts[position]): None for position in self.distinct_inputs}
        else:
            distinct = dict.fromkeys(zip(self._first_alike, layouts, strict=True))
        return self.sizes_among(distinct)

    def sizes_among(self, distinct: Collection[tuple[int, Layout]]) -> dict[str, int] | None:
        """As `sizes_for`, from the positions and layouts of some inputs, which stand for all that are like them."""
        sizes = symbol_values([self.inputs[position] for position, _ in distinct], [one for _, one in distinct])
        for position, (shape, strides) in distinct:
            spec = self.inputs[position]
            if not (spec.has_shape(shape, sizes) if position in self.growing else spec.fits(shape, strides, sizes)):
                return None
        return sizes if self.allows(sizes) else None

    @cached_property
    def growing(self) -> set[int]:
        """The inputs that rows are appended to. They may come in any layout."""
        return {append.input for append in self.appends}

    @cached_property
    def _first_alike(self) -> list[int]:
        firsts: dict[Any, int] = {}
        return [firsts.setdefault((str(spec), n in self.growing), n) for n, spec in enumerate(self.inputs)]

    @cached_property
    def distinct_inputs(self) -> list[int]:
        return sorted(set(self._first_alike))

    @cached_property
    def appends_alike(self) -> list[list[Append]]:
        groups: dict[str, list[Append]] = {}
        written = {
            value: spec
            for subgraph in self.subgraphs
            for value, spec in zip(subgraph.writes, self.written_specs(subgraph), strict=True)
        }
        for append in self.appends:
            rows = written[self.outputs[append.output].value]
            groups.setdefault(str([self.inputs[append.input], rows, append.dim, append.length]), []).append(append)
        return list(groups.values())

    def written_specs(self, subgraph: Subgraph) -> list[TensorSpec]:
        """With the plan's names for the sizes."""
        graph = self.graphs[subgraph.graph]
        return [spec.renamed(dict(zip(graph.symbols, subgraph.symbols, strict=True))) for spec in graph.output_specs]

    @cached_property
    def symbols_written(self) -> list[set[str]]:
        """For each subgraph, the sizes on which the layouts of its results depend."""
        specs = map(self.written_specs, self.subgraphs)
        return [set().union(*(symbols_in(n) for one in some for n in (*one.shape, *one.strides))) for some in specs]

    def allows(self, sizes: Mapping[str, int]) -> bool:
        if math.prod(sizes.values()) > MOST_ELEMENTS:
            limited = (subgraph for subgraph in self.subgraphs if not self.graphs[subgraph.graph].empty_carrier)
            if any(math.prod(subgraph.own_sizes(sizes).values()) > MOST_ELEMENTS for subgraph in limited):
                return False
        return hold(self.conditions, sizes)

    def to_json(self) -> dict[str, Any]:
        fields = {_STORED_NAMES.get(name, name): getattr(self, name) for name in self.__dataclass_fields__}
        return {**fields, "graphs": {digest: graph.to_json() for digest, graph in self.graphs.items()}}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Plan":
        typed: dict[str, Any] = {
            "inputs": [TensorSpec(*spec) for spec in data["inputs"]],
            "graphs": {digest: Graph.from_json(graph) for digest, graph in data["graphs"].items()},
            "subgraphs": [Subgraph(*subgraph) for subgraph in data["steps"]],
            "updates": [tuple(update) for update in data["updates"]],
            "outputs": [Output(*output) for output in data["outputs"]],
            "appends": tuple(Append(*append) for append in data.get("appends", ())),
        }
        if data.get("training"):
            training = Training(*data["training"])
            backward = {position: Backward(*one) for position, one in training.backward.items()}
            typed["training"] = training._replace(backward=backward)
        plain = {name: value for name, value in data.items() if name not in _STORED_NAMES.values()}
        return cls(**{**plain, **typed})


def symbol_values(specs: Sequence[TensorSpec], layouts: Layouts) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for spec, (shape, strides) in zip(specs, layouts, strict=True):
        for expected, actual in zip([*spec.shape, *spec.strides], [*shape, *strides], strict=True):
            if isinstance(expected, str):
                sizes.setdefault(expected, actual)
    return sizes


def hold(conditions: Sequence[Expression], sizes: Mapping[str, int]) -> bool:
    try:
        return all(evaluate(condition, sizes) for condition in conditions)
    except ZeroDivisionError:
        return False
