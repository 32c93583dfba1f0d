"""Tokens that one plan computes in a row, each in one native call, with the call taken apart only once.

Meanwhile the model's cache object is not kept up to date. `finish` gives it what the last token has left.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.dispatch.forecast import Forecast, TokenSizes
from torch_modcache.dispatch.runner import PlanRunner
from torch_modcache.errors import CaptureError
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.results import output_among
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.executor.stretches import Operands
from torch_modcache.guards.call import Call, current_modes
from torch_modcache.native.growing_cache import CachesOfACall
from torch_modcache.native.token_rules import best_tokens, library_reads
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
        if not (stretch and stretch.can_use_caches):
            return None
        if any(value < len(call.tensors) and _is_among(call.tensors[value], changing) for value in plan.output_values):
            return None  # it would be changed in place after it was returned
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
        (self._logits,) = _fresh_outputs(plan)
        self._stretch = self._schedule.stretches[0]
        self._values: list[Any] = [*call.tensors, *live.state, *[None] * (plan.value_count - plan.source_count)]
        self._forecast = Forecast(plan, call.tensors, [*self._changing, *self._counters])
        self._buffers: CachesOfACall | None = None
        self._best_tokens: array[int] | None = None  # once the library is known to read these logits
        self._operands: Operands | None = None
        self._latest_sizes: dict[str, int] | None = None
        self._can_go_on = True

    @property
    def sized(self) -> SizedPlan:
        return self._sized

    def logits(self, changing: Sequence[torch.Tensor], tests_the_model: bool) -> torch.Tensor | None:
        """None: this token needs an ordinary call, after `finish`.

        A tensor that is `changing` may be the last token's with other contents.
        `tests_the_model`: code of the user's has run since the last token.
        """
        if (sizes := self._advance(changing, tests_the_model, None)) is None:
            return None
        return output_among(self._values, self._logits, sizes)

    def best_tokens(self, changing: Sequence[torch.Tensor], tests_the_model: bool) -> list[int] | None:
        """As `logits`, for a greedy choice. Only the first token's become a tensor, which serves for `finish`."""
        if tokens := self._best_tokens:
            return None if self._advance(changing, tests_the_model, tokens) is None else tokens.tolist()
        if (logits := self.logits(changing, tests_the_model)) is None:
            return None
        if library_reads(logits) and not self._logits.view:
            self._best_tokens = array("q", [0] * len(logits))
        return best_tokens(logits)

    def finish(self) -> None:
        sizes, values = self._latest_sizes, self._values
        self._latest_sizes, self._operands, self._buffers, self._values = None, None, None, []
        if sizes is not None:
            self._caches.take_views(self._plan)
            self._binding.answer(SizedPlan(self._sized.router, sizes), values, self._containers, self._caches)
            del values
            self._caches.part_from_earlier_tokens()

    def _is_undisturbed(self) -> bool:
        try:
            return current_modes(True) == self._modes and self._live.guards.hold() and not internals.is_profiling()
        except CaptureError:
            return False

    def _advance(
        self, changing: Sequence[torch.Tensor], tests_the_model: bool, best_tokens: "array[int] | None"
    ) -> dict[str, int] | None:
        """Computes a token if it can, and returns its sizes."""
        if not (self._can_go_on and self._stretch.health.available) or (tests_the_model and not self._is_undisturbed()):
            return None
        if self._runner.schedule(self._use, self._live.state) is not self._schedule:
            return None
        if tests_the_model:
            self._operands = None
        for position, tensor in zip(self._changing, changing, strict=True):
            if tensor is not self._values[position]:
                self._replace(position, tensor)
        token, monitor, router = self._forecast.next_token(), self._binding.precision, self._sized.router
        if token is None or router is not self._binding.router or (monitor and not monitor.lets_pass(router)):
            return None
        if not self._compute(token, best_tokens):
            return None
        if self._counters or self._plan.numbers:
            self._count_on(token.sizes)
        return token.sizes

    def _replace(self, position: int, tensor: torch.Tensor) -> None:
        self._values[position] = tensor
        self._forecast.note_replacement(position, tensor)
        if self._operands:
            self._stretch.replace(self._operands, position, tensor)

    def _compute(self, token: TokenSizes, best_tokens: "array[int] | None") -> bool:
        plan, values, caches = self._plan, self._values, self._caches
        if self._buffers is None:
            values[: len(plan.inputs)] = caches.laid_out(plan, values[: len(plan.inputs)])
            self._buffers = caches.for_library(plan)
        try:
            self._operands = self._operands or self._tested_operands()
            self._stretch.run(self._operands, values, token.sizes, self._buffers, best_tokens)
        except Exception:  # an ordinary call meets it again, and recovers or raises as the plain model does
            return False
        self._buffers.keep_rows(token.lengths)
        self._latest_sizes = token.sizes
        return True

    def _tested_operands(self) -> Operands:
        try:
            if self._watch:
                self._watch.start_call(self._live.state)
            return self._stretch.operands(self._values)
        finally:
            if self._watch:
                self._watch.end_call()

    def _count_on(self, sizes: dict[str, int]) -> None:
        """A cache with a sliding window counts its tokens, and the plan takes that count as a size."""
        counts = [len(self._values[position]) + 1 for position in self._counters]
        for position, count in zip(self._counters, counts, strict=True):
            self._replace(position, size_carrier([count]))
        self._can_go_on = set(counts) == {evaluate(number, sizes) for number in self._plan.numbers.values()}


def _is_among(tensor: torch.Tensor, tensors: Sequence[torch.Tensor]) -> bool:
    return any(tensor is other for other in tensors)


def _fresh_outputs(plan: Plan) -> list[Output]:
    return [output for output in plan.outputs if output.value in plan.fresh_results]
