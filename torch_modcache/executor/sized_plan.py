"""Runs a plan at one set of sizes. Inference, training and packed models all go through its one loop."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import torch

from torch_modcache.executor.faults import Failure, InputRefused, Unavailable, blame_code, blame_device
from torch_modcache.executor.layouts import Layout, conform
from torch_modcache.executor.results import Results, require_own_memory
from torch_modcache.executor.router import Router
from torch_modcache.executor.run import Run
from torch_modcache.executor.runnable import Runner
from torch_modcache.executor.schedule import UNSETTLED, Schedule
from torch_modcache.executor.side_effects import RandomState
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.plan import Plan, Subgraph

_TRIES_PER_ROUTE = 4


class _StartAgain(Exception):
    """A fault has spoiled the values so far. No tensor of the user's has been changed yet."""


class SizedSubgraph(NamedTuple):
    carriers: list[torch.Tensor]  # which tell the code its sizes
    read: Callable[[Any], Sequence[torch.Tensor]]  # picks its arguments from the values
    writes: list[Layout]

    @classmethod
    def of(cls, plan: Plan, subgraph: Subgraph, sizes: dict[str, int]) -> "SizedSubgraph":
        graph, own, reads = plan.graphs[subgraph.graph], subgraph.own_sizes(sizes), subgraph.reads
        return cls(
            graph.size_carriers(list(own.values())),
            itemgetter(*reads) if len(reads) > 1 else lambda values: [values[number] for number in reads],
            [Layout.of(value, spec, own) for value, spec in zip(subgraph.writes, graph.output_specs, strict=True)],
        )


class SizedPlan:
    def __init__(self, router: Router, sizes: dict[str, int]) -> None:
        self.router, self.plan, self.sizes = router, router.plan, sizes
        self.schedule = UNSETTLED
        plan = self.plan
        self.numbers = {int(position): evaluate(number, sizes) for position, number in plan.numbers.items()}
        self._subgraphs = [SizedSubgraph.of(plan, subgraph, sizes) for subgraph in plan.subgraphs]
        self._dead_after = plan.dead_after[: len(plan.forward_subgraphs)]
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

    def finish(self, values: list[Any]) -> list[torch.Tensor]:
        """Writes back what forward changes in place, and returns its tensors."""
        return self._results.finish(values)

    def run_subgraph(self, run: Run, position: int) -> None:
        """Tries one route after another."""
        carriers, read, writes = self._subgraphs[position]
        values = run.values
        while schedule := run.schedule:
            ready = schedule.subgraphs[position]
            try:
                if not ready.health.available:
                    raise Unavailable
                arguments = [*carriers, *(run.arguments_for(ready) if schedule.moves_tensors else read(values))]
                start = perf_counter()
                if run.is_profiled:
                    with torch.profiler.record_function(f"modcache: {ready.route.subgraph.name}"):
                        results = ready.function(arguments)
                else:
                    results = ready.function(arguments)
                ready.route.seconds = perf_counter() - start
                self._keep(run, writes, results)
            except Exception as error:
                failure = Failure.of(error)
            else:
                run.ran_code |= ready.runner is not Runner.EAGER_KERNELS
                return
            self._recover(run, schedule, failure, position)
        self._keep(run, writes, self.router.routes[position][0].at_home([*carriers, *read(values)]))

    def _forward(self, run: Run) -> None:
        values = run.values
        for position, dead in enumerate(self._dead_after):
            self._advance(run, position)
            for value in dead:
                values[value] = None
                if run.copies:
                    run.copies.pop(value, None)
        while (schedule := run.schedule) and schedule.moves_tensors:
            try:
                for layout in self._result_layouts:
                    values[layout.value] = run.on_device(layout.value, layout.device)
                return
            except Exception as error:
                failure = Failure.of(error)
            self._recover(run, schedule, failure, None)

    def _advance(self, run: Run, position: int) -> None:
        self.run_subgraph(run, position)

    def _keep(self, run: Run, writes: list[Layout], results: Sequence[torch.Tensor]) -> None:
        for layout, tensor in zip(writes, results, strict=True):
            run.values[layout.value] = conform(tensor, layout)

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
