"""Runs a plan at one set of sizes. Inference, training and packed models all go through its one loop."""

from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from time import perf_counter
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.executor.faults import Failure, InputRefused, Unavailable, blame_code, blame_device
from torch_modcache.executor.layouts import Layout, conform
from torch_modcache.executor.results import Results, require_own_memory
from torch_modcache.executor.router import Router
from torch_modcache.executor.run import Run
from torch_modcache.executor.schedule import UNSETTLED, ReadySubgraph, Schedule
from torch_modcache.executor.side_effects import RandomState
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import Function
from torch_modcache.plan.plan import Plan, Subgraph
from torch_modcache.reporting.work import Arithmetic

_TRIES_PER_ROUTE = 4


class _StartAgain(Exception):
    """A fault has spoiled the values so far. No tensor of the user's has been changed yet."""


class SizedSubgraph:
    __slots__ = ("carriers", "dead", "need_no_conforming", "read", "writes", "written")

    def __init__(self, plan: Plan, subgraph: Subgraph, sizes: dict[str, int], dead: list[int]) -> None:
        graph, own, reads = plan.graphs[subgraph.graph], subgraph.own_sizes(sizes), subgraph.reads
        self.carriers = graph.size_carriers(list(own.values()))  # which tell the code its sizes
        self.read: Callable[[Any], Sequence[torch.Tensor]] = (
            itemgetter(*reads) if len(reads) > 1 else lambda values: [values[number] for number in reads]
        )
        specs = zip(subgraph.writes, graph.output_specs, strict=True)
        self.writes = [Layout.of(value, spec, own) for value, spec in specs]
        self.dead = dead  # the values to let go of once it has run
        # Once results have come exactly as planned, one call into C tells whether later ones are like them.
        self.need_no_conforming: Callable[..., bool] | None = None
        self.written = slice(subgraph.writes[0], subgraph.writes[-1] + 1) if subgraph.writes else slice(0)


class SizedPlan:
    def __init__(self, router: Router, sizes: dict[str, int]) -> None:
        self.router, self.plan, self.sizes = router, router.plan, sizes
        self.schedule = UNSETTLED
        plan = self.plan
        self.numbers = {int(position): evaluate(number, sizes) for position, number in plan.numbers.items()}
        # In training, autograd must first save what it needs, so values are let go of outside the loop.
        pairs = zip(plan.subgraphs, plan.dead_after, strict=True)
        self._subgraphs = [SizedSubgraph(plan, one, sizes, [] if plan.training else dead) for one, dead in pairs]
        self._blanks = [None] * (plan.value_count - plan.source_count)
        self._results = Results(plan, sizes)
        self._result_layouts = [one for sized in self._subgraphs for one in sized.writes if one.value in plan.results]

    def settle(self, state: list[torch.Tensor], mid_call: bool = False) -> Schedule:
        self.schedule = schedule = self.router.settle(self.sizes, state, mid_call)
        return schedule

    def compute(self, schedule: Schedule | None, inputs: list[torch.Tensor], state: list[torch.Tensor]) -> Run:
        """It changes no tensor, so any subgraph can be run again on another device. See `Run` for no `schedule`."""
        plan = self.plan
        if plan.updates:
            require_own_memory([target for target, _ in plan.updates], inputs + state)
        random = RandomState(subgraph.home for subgraph in plan.subgraphs) if plan.random else None
        run = Run(schedule, [*inputs, *state, *self._blanks], state)
        while True:
            try:
                self._forward(run)
                return run
            except BaseException as error:
                if random:
                    random.restore()
                if not isinstance(error, _StartAgain):
                    raise
            run.values, run.ran_code = [*inputs, *state, *self._blanks], False

    def arithmetic(self) -> Arithmetic:
        """That of the forward subgraphs, as the schedule has them now."""
        plan, schedule, parts = self.plan, self.schedule, []
        for position, subgraph in enumerate(plan.forward_subgraphs):
            # Every subgraph counts for something, or a plan that only moves data would have no share.
            operations = max(evaluate(plan.arithmetic[position], self.sizes), 1) if plan.arithmetic else 1
            ready = schedule.subgraphs[position] if schedule.subgraphs else None
            is_compiled = bool(ready and ready.is_compiled and schedule.is_useful)
            is_compilable = not (subgraph.eager_reason or (ready and ready.failure))
            parts.append(Arithmetic(operations * is_compiled, operations * is_compilable, operations))
        return Arithmetic.of_all(parts)

    def finish(self, values: list[Any]) -> list[torch.Tensor]:
        """Writes back what forward changes in place, and returns its tensors."""
        return self._results.finish(values)

    def run_subgraphs(self, run: Run, position: int, stop: int) -> None:
        """Runs those from the position up to `stop`, and tries one route after another for each.

        A subgraph's weights push the interpreter out of the processor's caches, so every call and lookup between two
        subgraphs costs microseconds. That is why this is one long function.
        """
        values, subgraphs = run.values, self._subgraphs
        results: Sequence[torch.Tensor]
        while True:
            schedule = run.schedule
            try:
                while position < stop:
                    sized = subgraphs[position]
                    if schedule is None:
                        results = self.router.routes[position][0].at_home([*sized.carriers, *sized.read(values)])
                    else:
                        ready = schedule.subgraphs[position]
                        if not ready.health.available:
                            raise Unavailable
                        reads = run.arguments_for(ready) if schedule.moves_tensors else sized.read(values)
                        function = _profiled(ready) if run.is_profiled else ready.function
                        start = perf_counter()
                        results = function([*sized.carriers, *reads])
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
                    if schedule is not None and ready.is_compiled:
                        run.ran_code = True
                    position += 1
                return
            except Exception as error:
                if schedule is None:
                    raise
                failure = Failure.of(error)
            self._recover(run, schedule, failure, position)

    def _forward(self, run: Run) -> None:
        self.run_subgraphs(run, 0, len(self._subgraphs))
        while (schedule := run.schedule) and schedule.moves_tensors:
            try:
                for layout in self._result_layouts:
                    run.values[layout.value] = run.on_device(layout.value, layout.device)
                return
            except Exception as error:
                failure = Failure.of(error)
            self._recover(run, schedule, failure, None)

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
            route.at_home([*self._subgraphs[position].carriers, *arguments])
        except Exception:
            return True
        return False


def _profiled(ready: ReadySubgraph) -> Function:
    function: Function = torch.profiler.record_function(f"modcache: {ready.route.subgraph.name}")(ready.function)
    return function
