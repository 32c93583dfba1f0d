"""Tokens that one plan computes in a row, each in one native call, with the call taken apart only once.

Meanwhile the model's cache object is not kept up to date. `finish` gives it what the last token has left.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.dispatch.runner import PlanRunner
from torch_modcache.errors import CaptureError
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.results import output_among
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.guards.call import Call, current_modes
from torch_modcache.native.library import free_tensors
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import size_carrier
from torch_modcache.plan.plan import Output, Plan
from torch_modcache.planning.binding import Binding, Live
from torch_modcache.planning.bindings import BoundPlan
from torch_modcache.session.session import Session
from torch_modcache.session.uses import Use


class Constancy(NamedTuple):
    """What a streak takes to be the same for each token. Two calls in a row show whether it is."""

    binding: Binding
    tensors: list[int]  # the ids of the inputs that neither change nor grow


class _Computed(NamedTuple):
    values: list[Any]
    sizes: dict[str, int]


class Streak:
    @classmethod
    def of(
        cls,
        bound: BoundPlan,
        call: Call,
        changing: Sequence[torch.Tensor],
        caches: GrowingCaches,
        runner: PlanRunner,
        session: Session,
    ) -> "Streak | None":
        """None unless the whole plan is one native call that only reads its inputs, and gives logits and new rows."""
        binding, sized = bound
        plan, live = sized.plan, binding.live
        is_watched = session.options.check or session.is_warming_up or binding.pending_check or caches.is_exposed
        if is_watched or not live or live.derived_weights or call.autocast or internals.is_profiling():
            return None
        if plan.updates or plan.random or not plan.appends or len(_fresh_outputs(plan)) != 1:
            return None
        stretch = runner.schedule(Use(*bound), live.state).stretches.get(0)
        if not (stretch and stretch.keeps_rows):
            return None
        return cls(bound, live, call, changing, caches, runner)

    def __init__(
        self,
        bound: BoundPlan,
        live: Live,
        call: Call,
        changing: Sequence[torch.Tensor],
        caches: GrowingCaches,
        runner: PlanRunner,
    ) -> None:
        self._binding, self._sized = bound
        self._use, self._live, self._caches, self._runner = Use(*bound), live, caches, runner
        self._plan = plan = self._sized.plan
        self._schedule, self._watch = self._sized.schedule, self._sized.router.joint_watch
        self._modes, self._containers = call.modes, call.parts.containers
        ids = list(map(id, call.tensors))
        self._changing = [ids.index(id(tensor)) for tensor in changing]
        self._counters = range(len(call.parts.tensors), len(ids))
        varying = {*self._changing, *self._counters, *plan.growing}
        self.constancy = Constancy(self._binding, [one for n, one in enumerate(ids) if n not in varying])
        self._measured = {*plan.distinct_inputs, *self._changing, *(group[0].input for group in plan.appends_alike)}
        self._measured.update(self._counters)
        (self._logits,) = _fresh_outputs(plan)
        self._values: list[Any] = [*call.tensors, *live.state, *[None] * (plan.value_count - plan.source_count)]
        self._latest: _Computed | None = None
        self._can_go_on = True

    @property
    def sized(self) -> SizedPlan:
        return self._sized

    def logits(self, changing: Sequence[torch.Tensor], tests_the_model: bool) -> torch.Tensor | None:
        """None: this token needs an ordinary call, after `finish`.

        `tests_the_model`: code of the user's has run since the last token.
        """
        values, plan, stretch = self._values.copy(), self._plan, self._schedule.stretches[0]
        if not (self._can_go_on and stretch.health.available) or (tests_the_model and not self._is_undisturbed()):
            return None
        if self._runner.schedule(self._use, self._live.state) is not self._schedule:
            return None
        for position, tensor in zip(self._changing, changing, strict=True):
            values[position] = tensor
        self._put_in_cache(values)
        sizes = plan.sizes_among([(n, (values[n].shape, values[n].stride())) for n in self._measured])
        monitor, router = self._binding.precision, self._sized.router
        if sizes is None or router is not self._binding.router or (monitor and not monitor.lets_pass(router)):
            return None
        if not self._compute(values, sizes, tests_weights=tests_the_model or not self._latest):
            return None
        self._count_on(sizes)
        return output_among(values, self._logits, sizes)

    def finish(self) -> None:
        latest, self._latest, self._values = self._latest, None, []
        if latest:
            sized = SizedPlan(self._sized.router, latest.sizes)
            self._binding.answer(sized, latest.values, self._containers, self._caches)
            del latest
            self._caches.part_from_earlier_tokens()

    def _is_undisturbed(self) -> bool:
        try:
            return current_modes(True) == self._modes and self._live.guards.hold() and not internals.is_profiling()
        except CaptureError:
            return False

    def _put_in_cache(self, values: list[Any]) -> None:
        plan = self._plan
        if not self._latest:
            values[: len(plan.inputs)] = self._caches.laid_out(plan, values[: len(plan.inputs)])
            return
        for group in plan.appends_alike:
            for append, tensor in zip(group, self._caches.tensors_of(group), strict=True):
                values[append.input] = tensor

    def _compute(self, values: list[Any], sizes: dict[str, int], tests_weights: bool) -> bool:
        rows = array("Q")
        try:
            if self._watch:
                self._watch.start_call(self._live.state) if tests_weights else self._watch.start_call_untested()
            try:
                self._schedule.stretches[0].run(values, sizes, rows)
            except Exception:  # an ordinary call meets it again, and recovers or raises as the plain model does
                return False
            self._caches.append(self._plan, rows, sizes)
            self._latest = _Computed(values, sizes)
            return True
        finally:
            free_tensors(rows)
            if self._watch:
                self._watch.end_call()

    def _count_on(self, sizes: dict[str, int]) -> None:
        """A cache with a sliding window counts its tokens, and the plan takes that count as a size."""
        if self._counters or self._plan.numbers:
            counts = [len(self._values[position]) + 1 for position in self._counters]
            for position, count in zip(self._counters, counts, strict=True):
                self._values[position] = size_carrier([count])
            self._can_go_on = set(counts) == {evaluate(number, sizes) for number in self._plan.numbers.values()}


def _fresh_outputs(plan: Plan) -> list[Output]:
    return [output for output in plan.outputs if output.value in plan.fresh_results]
