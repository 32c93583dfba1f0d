"""Calls of a packed plan that read panels, and not the weights from which those were prepared."""

import contextlib
from typing import NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.errors import NoDeviceError
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.run import Run
from torch_modcache.executor.schedule import Schedule
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.executor.stretches import Member, Prepared, Stretch
from torch_modcache.packing.panel_rows import places_in
from torch_modcache.packing.weights import State
from torch_modcache.plan.plan import Plan
from torch_modcache.process.garbage import return_free_memory


class _Lean(NamedTuple):
    prepared: Prepared
    state: list[torch.Tensor | None]  # only what the programs read themselves


class LeanCalls:
    """They need a plan that is one native call. Any other call takes `whole_state`, which brings the weights back."""

    def __init__(self, plan: Plan, state: State) -> None:
        self._plan, self._state = plan, state
        self._whole: list[torch.Tensor] | None = None
        self._lean: dict[tuple[Member, ...], _Lean] = {}
        # Once false it stays so, or calls of two kinds could take turns to drop and rebuild the weights.
        self._is_possible = not (plan.updates or plan.random) and any(map(state.weights.may_let_go, state.names))

    def whole_state(self) -> list[torch.Tensor]:
        """The plan holds it until it has a lean way."""
        whole = self._whole or list(self._state)
        self._whole = None if self._lean else whole
        return whole

    def compute(
        self, sized: SizedPlan, schedule: Schedule, inputs: list[torch.Tensor], caches: GrowingCaches | None
    ) -> Run | None:
        """None: the call needs the whole state, and nothing has been changed."""
        stretch = schedule.stretches.get(0)
        if not stretch or not (lean := self._lean.get(tuple(stretch.members))):
            return None
        # Not sooner, since the first call of the next plan would only bring them back.
        if self._state.weights.let_go():
            return_free_memory()
        if not (run := sized.compute_in_one_call(schedule, lean.prepared, inputs, lean.state, caches)):
            self._state.weights.note_failure()
        return run

    def take_over(self, sized: SizedPlan, schedule: Schedule, whole: list[torch.Tensor]) -> None:
        """After a call with the `whole` state."""
        if not self._is_possible or schedule.awaited or internals.is_profiling():
            return
        if not schedule.is_compared:  # that call has made the comparisons
            with contextlib.suppress(NoDeviceError):
                schedule = sized.router.settle(sized.sizes, whole, mid_call=True)
        if schedule.is_compared and not schedule.awaited:
            stretch = schedule.stretches.get(0)
            if stretch and stretch.stop == len(self._plan.subgraphs) and (lean := self._lean_for(stretch, whole)):
                self._lean, self._whole = {tuple(stretch.members): lean}, None
            else:
                self._lean, self._is_possible = {}, False

    def _lean_for(self, stretch: Stretch, whole: list[torch.Tensor]) -> _Lean | None:
        weights, first = self._state.weights, len(self._plan.inputs)
        names, tensors = dict(enumerate(self._state.names, first)), dict(enumerate(whole, first))
        needed = self._plan.results.union(*(member.reads() for member in stretch.members))
        frozen = [(one.frozen, one.values_at(one.frozen.preparation.reads)) for one in stretch.members if one.frozen]
        # Nothing tests the prepared weights in a lean call.
        if any(value not in names or names[value] in weights.changing for _, values in frozen for value in values):
            return None
        for code, values in frozen:
            prepared = code.current([tensors[value] for value in values]).prepared
            for part, made in zip(code.preparation.parts, prepared.parts, strict=True):
                reads = [values[position] for position in part.preparation.reads]
                for position, rows in places_in(made, [tensors[value] for value in reads]):
                    if reads[position] not in needed:
                        weights.offer(names[reads[position]], rows)
        if not any(weights.is_in_panels(name) for value, name in names.items() if value not in needed):
            return None
        state = [tensor if value in needed else None for value, tensor in tensors.items()]
        return _Lean(stretch.prepared_for([*[None] * first, *whole]), state)
