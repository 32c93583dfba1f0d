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
from torch_modcache.native.library import take_tensors, tensor_array
from torch_modcache.native.running import ProgramFunction, ProgramSequence, Stage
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


class _Prepared(NamedTuple):
    watch: Watch | None  # they are current for as long as the call's watch is this one
    tensors: list[torch.Tensor]
    addresses: "array[int]"


class Stretch:
    def __init__(self, plan: Plan, start: int, members: Sequence[Member]) -> None:
        self.stop, self.members = start + len(members), members
        self.health = members[0].route.device.health
        written = [value for member in members for value in member.route.subgraph.writes]
        later = plan.results.union(*(subgraph.reads for subgraph in plan.subgraphs[self.stop :]))
        self._rows = _rows_among(written, plan) if len(members) == len(plan.subgraphs) else []
        self._results = [value for value in written if value in later and value not in self._rows] + self._rows
        self._given = sorted({value for member in members for value in member.reads()}.difference(written))
        self._dead = [value for dead in plan.dead_after[start : self.stop] for value in dead if value in self._given]
        self._symbols = list(dict.fromkeys(name for member in members for name in member.route.subgraph.symbols))
        self._sequence = self._joined(written)
        self._prepared: _Prepared | None = None
        for position, member in enumerate(members):
            member.route.time_by(self._sequence, position)

    @property
    def keeps_rows(self) -> bool:
        """Whether it is a whole plan, whose caches' new rows stay in the library."""
        return bool(self._rows)

    def run(self, values: list[Any], sizes: Mapping[str, int], rows: "array[int] | None") -> None:
        """If it raises, the values are as they were.

        The new rows of a whole plan's caches need not become Python's tensors, so `rows` gets the handles on them.
        """
        prepared, watch = self._prepared, current_watch()
        if prepared is None or prepared.watch is not watch:
            prepared = self._prepared = None  # first, so that memory never holds both
            prepared = self._prepare(values, watch)
        given = tensor_array(map(values.__getitem__, self._given)) + prepared.addresses
        handles = self._sequence.run_to_handles(given, [sizes[name] for name in self._symbols])
        if self._rows and rows is not None:
            rows += handles[-len(self._rows) :]
            del handles[-len(self._rows) :]
        for value, tensor in zip(self._results, take_tensors(handles), strict=False):
            values[value] = tensor
        for value in self._dead:
            values[value] = None

    def _prepare(self, values: list[Any], watch: Watch | None) -> _Prepared:
        tensors, is_covered = [], True
        for member in self.members:
            if frozen := member.frozen:
                held = frozen.current([values[value] for value in member.values_at(frozen.preparation.reads)])
                tensors += held.prepared.tensors
                is_covered &= held.covered_by is watch is not None or not frozen.preparation.reads
        prepared = _Prepared(watch, tensors, tensor_array(tensors))
        self._prepared = prepared if is_covered else None
        return prepared

    def _joined(self, written: list[int]) -> ProgramSequence:
        counts = [len(one.frozen.preparation.graph.outputs) if one.frozen else 0 for one in self.members]
        next_prepared, given_count = len(self._given), len(self._given) + sum(counts)
        numbers = {value: number for number, value in enumerate(self._given)}
        numbers |= {value: number for number, value in enumerate(written, given_count)}
        stages = []
        for member, count in zip(self.members, counts, strict=True):
            assert member.program
            reads = [*map(numbers.__getitem__, member.reads()), *range(next_prepared, next_prepared + count)]
            symbols = list(map(self._symbols.index, member.route.subgraph.symbols))
            stages.append(Stage(member.program.loaded, reads, symbols))
            next_prepared += count
        return ProgramSequence(stages, given_count, len(self._symbols), [numbers[value] for value in self._results])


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
