"""Neighbouring subgraphs whose programs run in one native call. On the CPU that is mostly the whole plan."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from torch_modcache.executor.prepared import Frozen, current_watch
from torch_modcache.executor.route import Route
from torch_modcache.executor.staleness import Watch
from torch_modcache.native.growing_cache import CachesOfACall
from torch_modcache.native.library import tensor_array
from torch_modcache.native.running import CacheWiring, ProgramFunction, ProgramSequence, Stage
from torch_modcache.plan.graph import Function
from torch_modcache.plan.plan import Plan


class Member(NamedTuple):
    route: Route
    function: Function  # as the schedule has it

    @property
    def frozen(self) -> Frozen | None:
        return self.function if isinstance(self.function, Frozen) else None

    @property
    def program(self) -> ProgramFunction | None:
        """None if it is other code, or if a check or a device watches its runs."""
        function = self.frozen.function if self.frozen else self.function
        return function if isinstance(function, ProgramFunction) and not self.route.is_away else None

    def values_at(self, positions: Sequence[int]) -> list[int]:
        """From positions among the arguments, of which the first may carry the sizes."""
        first = bool(self.route.subgraph.symbols)
        return [self.route.subgraph.reads[position - first] for position in positions if position >= first]

    def reads(self) -> list[int]:
        return self.values_at(self.frozen.preparation.keeps) if self.frozen else self.route.subgraph.reads


class Prepared(NamedTuple):
    watch: Watch | None  # they are current for as long as the call's watch is this one
    tensors: list[torch.Tensor]
    addresses: "array[int]"


class Operands(NamedTuple):
    """The tensors of a call, as the library takes them. They serve further calls while the weights are unchanged."""

    addresses: "array[int]"
    prepared: Prepared  # which this keeps alive


class Stretch:
    def __init__(self, plan: Plan, start: int, members: Sequence[Member]) -> None:
        self.stop, self.members = start + len(members), members
        self.health = members[0].route.device.health
        written = [value for member in members for value in member.route.subgraph.writes]
        later = plan.results.union(*(subgraph.reads for subgraph in plan.subgraphs[self.stop :]))
        rows = _rows_among(written, plan) if len(members) == len(plan.subgraphs) else []
        self._results = [value for value in written if value in later and value not in rows] + rows
        self._given = sorted({value for member in members for value in member.reads()}.difference(written))
        self._dead = [value for dead in plan.dead_after[start : self.stop] for value in dead if value in self._given]
        self._symbols = list(dict.fromkeys(name for member in members for name in member.route.subgraph.symbols))
        counts = [len(one.frozen.preparation.graph.outputs) if one.frozen else 0 for one in members]
        # For the plan's values, those of the sequence. Its prepared weights lie between the given and the written.
        self._numbers = {value: number for number, value in enumerate(self._given)}
        self._numbers |= {value: number for number, value in enumerate(written, len(self._given) + sum(counts))}
        self._sequence = self._joined(counts)
        self._on_caches = self._joined_to_caches(plan, self._results[: -len(rows)]) if rows else None
        self._prepared: Prepared | None = None
        for position, member in enumerate(members):
            member.route.time_by(self._sequence, position)

    @property
    def can_use_caches(self) -> bool:
        """Whether it is a whole plan, whose growing tensors and their new rows need not be Python's."""
        return self._on_caches is not None

    def prepared_for(self, values: list[Any]) -> Prepared:
        prepared, watch = self._prepared, current_watch()
        if prepared is None or prepared.watch is not watch:
            prepared = self._prepared = None  # first, so that memory never holds both
            prepared = self._prepare(values, watch)
        return prepared

    def operands(self, values: list[Any], prepared: Prepared | None = None) -> Operands:
        """With weights that are `prepared` already, it reads only those values that the programs do."""
        prepared = prepared or self.prepared_for(values)
        return Operands(tensor_array(map(values.__getitem__, self._given)) + prepared.addresses, prepared)

    def replace(self, operands: Operands, value: int, tensor: torch.Tensor) -> None:
        """One of the plan's inputs. The caller keeps the tensor alive."""
        if value in self._numbers:
            operands.addresses[self._numbers[value]] = tensor_array([tensor])[0]

    def run(
        self,
        operands: Operands,
        values: list[Any],
        sizes: Mapping[str, int],
        caches: CachesOfACall | None,
        best_tokens: "array[int] | None" = None,
    ) -> None:
        """Puts its results among the values. If it raises, they are as they were.

        With the plan's `caches`, it reads those, and leaves their new rows in them. It can then fill
        `best_tokens` from its one result, in place of returning that.
        """
        sequence = self._on_caches if caches and self._on_caches else self._sequence
        results = sequence.run(operands.addresses, [sizes[name] for name in self._symbols], caches, best_tokens)
        for value, tensor in zip(self._results, results, strict=False):
            values[value] = tensor
        for value in self._dead:
            values[value] = None

    def _prepare(self, values: list[Any], watch: Watch | None) -> Prepared:
        tensors, is_covered = [], True
        for member in self.members:
            if frozen := member.frozen:
                held = frozen.current([values[value] for value in member.values_at(frozen.preparation.reads)])
                tensors += held.prepared.tensors
                is_covered &= held.covered_by is watch is not None or not frozen.preparation.reads
        prepared = Prepared(watch, tensors, tensor_array(tensors))
        self._prepared = prepared if is_covered else None
        return prepared

    def _joined(self, counts: list[int]) -> ProgramSequence:
        """The `counts` are of each member's prepared weights."""
        next_prepared, given_count = len(self._given), len(self._given) + sum(counts)
        numbers = self._numbers
        stages = []
        for member, count in zip(self.members, counts, strict=True):
            assert member.program
            reads = [*map(numbers.__getitem__, member.reads()), *range(next_prepared, next_prepared + count)]
            symbols = list(map(self._symbols.index, member.route.subgraph.symbols))
            stages.append(Stage(member.program.loaded, reads, symbols))
            next_prepared += count
        return ProgramSequence(stages, given_count, len(self._symbols), [numbers[value] for value in self._results])

    def _joined_to_caches(self, plan: Plan, results: list[int]) -> ProgramSequence:
        caches = [
            CacheWiring(
                [self._numbers.get(append.input, -1) for append in group],
                [self._numbers[plan.output_values[append.output]] for append in group],
            )
            for group in plan.appends_alike
        ]
        return self._sequence.on_caches([self._numbers[value] for value in results], caches)


def _rows_among(written: list[int], plan: Plan) -> list[int]:
    """Those of the plan's appends, group after group, or none unless each is written here and has no other use."""
    outputs = [plan.outputs[append.output] for group in plan.appends_alike for append in group]
    uses = Counter([*plan.output_values, *(source for _, source in plan.updates)])
    are_plain = all(value in written and uses[value] == 1 and not view for value, view in outputs)
    return [output.value for output in outputs] if are_plain else []


def stretches_of(plan: Plan, members: Sequence[Member], earlier: Mapping[int, Stretch]) -> dict[int, Stretch]:
    """By the position of the first subgraph. Training has none, since each subgraph is a node of autograd."""
    stretches = {}
    for start, some in () if plan.training else _runs_of_programs(members):
        is_unchanged = start in earlier and earlier[start].members == some
        stretches[start] = earlier[start] if is_unchanged else Stretch(plan, start, some)
    return stretches


def _runs_of_programs(members: Sequence[Member]) -> Iterator[tuple[int, list[Member]]]:
    start = 0
    for (has_program, _), run in groupby(members, lambda one: (bool(one.program), one.route.device)):
        some = list(run)
        if has_program:
            yield start, some
        start += len(some)
