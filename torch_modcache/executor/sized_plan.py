"""Runs a plan at one set of sizes. Inference, training and packed models all go through its one loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from operator import is_, itemgetter
from time import perf_counter
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.devices import DeviceFault
from torch_modcache.executor.chains import Link
from torch_modcache.executor.faults import Failure, InputRefused, Unavailable, blame_code, blame_device
from torch_modcache.executor.growing import GrowingCaches, laid_out_by_copying, lengths_after
from torch_modcache.executor.in_place import InPlaceWrites
from torch_modcache.executor.layouts import Layout, conform
from torch_modcache.executor.results import Results, require_own_memory
from torch_modcache.executor.router import Router
from torch_modcache.executor.run import Run
from torch_modcache.executor.schedule import UNSETTLED, ReadySubgraph, Schedule
from torch_modcache.executor.side_effects import RandomState
from torch_modcache.executor.stretches import Prepared, Stretch
from torch_modcache.native.library import why_missing
from torch_modcache.passes.partial_writes import WRITES_IN_PLACE
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import Function
from torch_modcache.plan.plan import Plan
from torch_modcache.reporting.subgraph import SubgraphReport
from torch_modcache.reporting.work import Arithmetic

_TRIES_PER_ROUTE = 4


class _StartAgain(Exception):
    """A fault has spoiled the values so far. No tensor of the user's has been changed yet."""


class SizedSubgraph:
    """Sized plans share one for as long as its results keep their layouts."""

    __slots__ = ("dead", "need_no_conforming", "read", "writes", "writes_in_place", "written")

    def __init__(self, plan: Plan, position: int, sizes: dict[str, int]) -> None:
        subgraph = plan.subgraphs[position]
        graph, own, reads = plan.graphs[subgraph.graph], subgraph.own_sizes(sizes), subgraph.reads
        self.read: Callable[[Any], Sequence[torch.Tensor]] = (
            itemgetter(*reads) if len(reads) > 1 else lambda values: [values[number] for number in reads]
        )
        specs = zip(subgraph.writes, graph.output_specs, strict=True)
        self.writes = [Layout.of(value, spec, own) for value, spec in specs]
        # The values to let go of once it has run. In training, autograd must first save what it needs.
        self.dead = [] if plan.training else plan.dead_after[position]
        # Once results have come exactly as planned, one call into C tells whether later ones are like them.
        self.need_no_conforming: Callable[..., bool] | None = None
        self.written = slice(subgraph.writes[0], subgraph.writes[-1] + 1) if subgraph.writes else slice(0)
        self.writes_in_place = subgraph.eager_reason == WRITES_IN_PLACE


class SizedPlan:
    def __init__(self, router: Router, sizes: dict[str, int]) -> None:
        """Generation makes one for each token, so what only single subgraphs need is made when one runs."""
        self.router, self.plan, self.sizes = router, router.plan, sizes
        self.schedule = UNSETTLED
        plan = self.plan
        self.numbers = {int(position): evaluate(number, sizes) for position, number in plan.numbers.items()}
        self._blanks = [None] * (plan.value_count - plan.source_count)
        self._results = Results(plan, sizes)

    @cached_property
    def _subgraphs(self) -> list[SizedSubgraph]:
        """It takes over what it can from the sized plan before it."""
        plan, sizes, (earlier_sizes, earlier) = self.plan, self.sizes, self.router.latest_sized
        changed = {name for name, size in sizes.items() if earlier_sizes.get(name) != size}
        subgraphs = [
            earlier[n] if earlier and changed.isdisjoint(plan.symbols_written[n]) else SizedSubgraph(plan, n, sizes)
            for n in range(len(plan.subgraphs))
        ]
        self.router.latest_sized = sizes, subgraphs
        return subgraphs

    @cached_property
    def carriers(self) -> list[list[torch.Tensor]]:
        """For each subgraph. They tell its code the sizes."""
        return _size_carriers(self.plan, self.sizes)

    def settle(self, state: Sequence[torch.Tensor], mid_call: bool = False) -> Schedule:
        self.schedule = schedule = self.router.settle(self.sizes, state, mid_call)
        return schedule

    def compute(
        self,
        schedule: Schedule | None,
        inputs: list[torch.Tensor],
        state: list[torch.Tensor],
        in_place: bool = False,
        caches: GrowingCaches | None = None,
    ) -> Run:
        """Any subgraph can be run again on another device, and a failure leaves every tensor as it was.

        `in_place` allows partial writes into the caller's tensors. Then `finish` must follow, with the same `caches`.
        See `Run` for no `schedule`.
        """
        plan, caches = self.plan, self._growing(caches)
        inputs = self._laid_out(inputs, caches)
        if plan.updates:
            require_own_memory([target for target, _ in plan.updates], inputs + state)
        random = RandomState(subgraph.home for subgraph in plan.subgraphs) if plan.random else None
        run = Run(schedule, [*inputs, *state, *self._blanks], state)
        if in_place and plan.updates:
            run.in_place = InPlaceWrites()
        run.caches = caches
        joint_watch = self.router.joint_watch if schedule else None
        while True:
            try:
                if joint_watch:
                    joint_watch.start_call(state)
                self._forward(run)
                if caches:
                    self._add_rows(run, caches)
                return run
            except BaseException as error:
                if random:
                    random.restore()
                if run.in_place:
                    run.in_place.undo()
                if not isinstance(error, _StartAgain):
                    raise
            finally:
                if joint_watch:
                    joint_watch.end_call()
            run.values, run.ran_code, run.rows_left_in = [*inputs, *state, *self._blanks], False, None

    def compute_in_one_call(
        self,
        schedule: Schedule,
        prepared: Prepared,
        inputs: list[torch.Tensor],
        state: list[Any],
        caches: GrowingCaches | None,
    ) -> Run | None:
        """For a plan that is one stretch, and neither draws nor writes. `state` may lack what has been `prepared`.

        None: it takes `compute`.
        """
        caches = self._growing(caches)
        run = Run(schedule, [*self._laid_out(inputs, caches), *state, *self._blanks], state)
        run.caches = caches
        if not self._ran_in_one_call(run, schedule.stretches[0], prepared):
            return None
        if caches:
            self._add_rows(run, caches)
        return run

    def arithmetic(self) -> Arithmetic:
        """That of the forward subgraphs, as the schedule has them now."""
        plan, schedule, parts = self.plan, self.schedule, []
        for position, subgraph in enumerate(plan.forward_subgraphs):
            operations = self._operations_in(position)
            ready = schedule.subgraphs[position] if schedule.subgraphs else None
            is_compiled = bool(ready and ready.is_compiled and schedule.is_useful)
            is_compilable = not (subgraph.eager_reason or (ready and ready.failure))
            parts.append(Arithmetic(operations * is_compiled, operations * is_compilable, operations))
        return Arithmetic.of_all(parts)

    def rows(self, module: str) -> list[SubgraphReport]:
        forward = len(self.plan.forward_subgraphs)
        return [
            replace(ready.report(module), arithmetic=self._operations_in(position) if position < forward else 0)
            for position, ready in enumerate(self.schedule.subgraphs)
        ]

    def _operations_in(self, position: int) -> int:
        """Every subgraph counts for something, or a plan that only moves data would have no share."""
        return max(evaluate(self.plan.arithmetic[position], self.sizes), 1) if self.plan.arithmetic else 1

    def finish(self, values: list[Any], caches: GrowingCaches | None = None) -> list[torch.Tensor]:
        """Writes back what forward changes in place, and returns its tensors."""
        return self._results.finish(values, self._growing(caches))

    def run_subgraphs(self, run: Run, position: int, stop: int) -> None:
        """Runs those from the position up to `stop`, and tries one route after another for each.

        A subgraph's weights push the interpreter out of the processor's caches, so every call and lookup between two
        subgraphs costs microseconds. That is why this is one long function.
        """
        values = run.values
        results: Sequence[torch.Tensor]
        ready: ReadySubgraph | None = None
        while True:
            schedule = run.schedule
            try:
                while position < stop:
                    stretch = schedule.stretches.get(position) if schedule else None
                    if stretch and self._ran_in_one_call(run, stretch):
                        position = stretch.stop
                        continue
                    chain = schedule.chains.get(position) if schedule else None
                    if chain and self._ran_on_their_device(run, chain, position):
                        position += len(chain)
                        continue
                    sized, carriers = self._subgraphs[position], self.carriers[position]
                    if sized.writes_in_place and run.in_place:
                        results, ready = self._write_in_place(run, run.in_place, position), None
                    elif schedule is None:
                        results = self.router.routes[position][0].at_home([*carriers, *sized.read(values)])
                    else:
                        ready = schedule.subgraphs[position]
                        if not ready.health.available:
                            raise Unavailable
                        reads = run.arguments_for(ready) if schedule.moves_tensors else sized.read(values)
                        function = _profiled(ready) if run.is_profiled else ready.function
                        start = perf_counter()
                        results = function([*carriers, *reads])
                        ready.route.seconds = perf_counter() - start
                        del reads
                    if sized.need_no_conforming and sized.need_no_conforming(*results):
                        values[sized.written] = results
                    else:
                        self._keep(run, sized, results)
                    for value in sized.dead:
                        values[value] = None
                        if run.copies:
                            run.copies.pop(value, None)
                    if ready and ready.is_compiled:
                        run.ran_code = True
                    position += 1
                return
            except Exception as error:
                if schedule is None:
                    raise
                failure = Failure.of(error)
            self._recover(run, schedule, failure, position)

    def _growing(self, caches: GrowingCaches | None) -> GrowingCaches | None:
        """The buffers are the library's. Without it, a cache is copied as it is outside `generate`."""
        return caches if self.plan.appends and not why_missing() else None

    def _laid_out(self, inputs: list[torch.Tensor], caches: GrowingCaches | None) -> list[torch.Tensor]:
        if not self.plan.appends:
            return inputs
        return caches.laid_out(self.plan, inputs) if caches else laid_out_by_copying(self.plan, inputs, self.sizes)

    def _add_rows(self, run: Run, caches: GrowingCaches) -> None:
        lengths = lengths_after(self.plan, self.sizes)
        if run.rows_left_in:
            run.rows_left_in.keep_rows(lengths)
        else:
            caches.append(self.plan, self._results.outputs_among(run.values), lengths)
        caches.take_views(self.plan)

    def _ran_in_one_call(self, run: Run, stretch: Stretch, prepared: Prepared | None = None) -> bool:
        """If not, its subgraphs run one by one, which shows each to a profiler, and shows which one fails."""
        if run.failures or run.is_profiled or not stretch.health.available:
            return False
        caches = run.caches.for_library(self.plan) if run.caches and stretch.can_use_caches else None
        try:
            stretch.run(stretch.operands(run.values, prepared), run.values, self.sizes, caches)
        except Exception:  # an operator that Python calls may raise anything
            return False
        run.ran_code, run.rows_left_in = True, caches
        return True

    def _ran_on_their_device(self, run: Run, chain: list[Link], start: int) -> bool:
        """If not, its subgraphs run one by one, with their tensors at home, where the next device can get them."""
        if run.failures or run.is_profiled or not chain[0].route.device.health.available:
            return False
        values = list(run.values)
        try:
            for position, (route, function, kept) in enumerate(chain, start):
                sized, begin = self._subgraphs[position], perf_counter()
                results = function([*self.carriers[position], *sized.read(values)], kept)
                route.seconds = perf_counter() - begin
                for layout, result in zip(sized.writes, results, strict=True):
                    values[layout.value] = conform(result, layout) if isinstance(result, torch.Tensor) else result
                for value in sized.dead:
                    values[value] = None
        except DeviceFault:
            raise
        except Exception:
            return False
        run.values[:], run.ran_code = values, True
        return True

    def _forward(self, run: Run) -> None:
        self.run_subgraphs(run, 0, len(self.plan.subgraphs))
        results = self.plan.results
        while (schedule := run.schedule) and schedule.moves_tensors:
            try:
                for layout in (one for sized in self._subgraphs for one in sized.writes if one.value in results):
                    run.values[layout.value] = run.on_device(layout.value, layout.device)
                return
            except Exception as error:
                failure = Failure.of(error)
            self._recover(run, schedule, failure, None)

    def _write_in_place(self, run: Run, writes: InPlaceWrites, position: int) -> list[torch.Tensor]:
        route = self.router.routes[position][0]
        places = (torch.device(spec.device) for spec in route.at_home.graph.inputs)
        reads = map(run.on_device, route.subgraph.reads, places)
        return writes.run(route.at_home, [*self.carriers[position], *reads])

    def _keep(self, run: Run, sized: SizedSubgraph, results: Sequence[torch.Tensor]) -> None:
        kept = [conform(tensor, layout) for layout, tensor in zip(sized.writes, results, strict=True)]
        run.values[sized.written] = kept
        if all(map(is_, kept, results)):
            guards = internals.TensorGuards(*kept, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            sized.need_no_conforming = guards.check

    def _recover(self, run: Run, schedule: Schedule, failure: Failure, position: int | None) -> None:
        """Marks the device or the code at fault, and finds another way. No `position`: results were going home."""
        run.failures += 1
        if run.failures > _TRIES_PER_ROUTE * sum(map(len, self.router.routes)):
            raise InputRefused(failure.text)
        ready = schedule.subgraphs[-1 if position is None else position]
        if failure.is_declined:
            stand_in = self.router.stand_in_for(ready, failure.text, self.sizes, run.state)
            subgraphs = [stand_in if one is ready else one for one in schedule.subgraphs]
            run.schedule = schedule._replace(subgraphs=subgraphs, moves_tensors=True)
            return
        if not (failure.needs_only_rerouting or blame_device(failure, ready, schedule)):
            is_plain = not (ready.is_compiled or ready.route.is_away)
            if position is None or is_plain or self._fails_at_home(run, position):
                raise InputRefused(failure.text)
            blame_code(failure, ready)
        # Earlier results may still lie on a device that the new schedule does not use.
        run.schedule = self.settle(run.state, mid_call=True)._replace(moves_tensors=True)
        run.copies = {}
        if self._must_start_again(run):
            raise _StartAgain

    def _must_start_again(self, run: Run) -> bool:
        """A subgraph that draws may have failed halfway, and a lost device takes its results with it."""
        return self.plan.random or run.has_lost_values(self.plan.source_count)

    def _fails_at_home(self, run: Run, position: int) -> bool:
        route = self.router.routes[position][0]
        try:
            reads = zip(route.subgraph.reads, route.at_home.graph.inputs, strict=True)
            arguments = [run.on_device(value, torch.device(spec.device)) for value, spec in reads]
            route.at_home([*self.carriers[position], *arguments])
        except Exception:
            return True
        return False


def _size_carriers(plan: Plan, sizes: dict[str, int]) -> list[list[torch.Tensor]]:
    made: dict[Any, list[torch.Tensor]] = {}
    carriers = []
    for subgraph in plan.subgraphs:
        if (key := (subgraph.graph, *subgraph.symbols)) not in made:
            made[key] = plan.graphs[subgraph.graph].size_carriers([sizes[name] for name in subgraph.symbols])
        carriers.append(made[key])
    return carriers


def _profiled(ready: ReadySubgraph) -> Function:
    function: Function = torch.profiler.record_function(f"modcache: {ready.route.subgraph.name}")(ready.function)
    return function
