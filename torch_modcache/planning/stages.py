"""A miss as a line of stages: Observed → Traced → Verified → Bound.

Each is immutable, and makes the next or raises CaptureError. `lookup.py` joins the line from the cache, `attempts.py`
walks it by tracing, and `background.py` does that in another process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Self

import torch

from torch_modcache.cache.plans import PlanCache, Record, plan_parts
from torch_modcache.capture.capture import capture
from torch_modcache.capture.time_limit import limit_for, time_limited
from torch_modcache.checking.choice import Choice
from torch_modcache.checking.distance import UNMEASURED, Distance
from torch_modcache.compiler.targets import for_training, why_kernels_are_missing
from torch_modcache.devices import find_device
from torch_modcache.errors import CaptureError, failures_contained
from torch_modcache.executor.router import Router
from torch_modcache.guards.arguments import Argument, arguments_of
from torch_modcache.guards.call import Call
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.observation import Observation, survey
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.guards.weight_hooks import attributes_kept
from torch_modcache.options import Options
from torch_modcache.passes.place import PlacementRequest
from torch_modcache.plan.plan import Layouts, Plan
from torch_modcache.planning.binding import Binding, ResultForm
from torch_modcache.planning.placement import placement_request
from torch_modcache.planning.verify import inputs_to_run_again, verify
from torch_modcache.precision import choosing
from torch_modcache.precision.monitor import PrecisionMonitor
from torch_modcache.session.session import Session
from torch_modcache.symbolic.symbols import tracing_lock

_OPERATORS_IF_UNCOUNTED = 1000

RouterFor = Callable[[str, Plan], Router]  # from a plan's digest and the plan


class Operators(NamedTuple):
    """Digests of what the eager call's operators were given."""

    numbers: str | None
    wiring: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Observed:
    """A call that the plain model has answered while it was watched."""

    model: torch.nn.Module
    name: str  # of the module in the wrapped model
    call: Call
    seen: Observation
    options: Options  # as they apply to this call
    request: PlacementRequest
    parts: dict[str, str]  # of its plan's key
    missing_kernels: str | None  # why, if that keeps the precision from being lowered
    is_rehearsed: bool  # by a warm-up

    @classmethod
    def of(
        cls,
        model: torch.nn.Module,
        name: str,
        call: Call,
        seen: Observation,
        options: Options,
        is_rehearsed: bool = False,
    ) -> Self:
        trains = torch.is_grad_enabled() and any(t.requires_grad for t in chain(call.tensors, model.parameters()))
        options = for_training(options) if trains else options
        missing_kernels = None
        if options.precision:
            missing_kernels = why_kernels_are_missing(options, [*model.parameters()] or call.tensors)
            options = replace(options, precision=None) if missing_kernels else options
        request, placement = placement_request(options, name)
        parts = plan_parts(
            type(model).__qualname__,
            **call.key_parts(),
            **choosing.key_parts(options.precision, model, name),
            placement=placement,
            accelerators=_accelerators_of(model, call),
            operators=seen.stream.calls_digest() if seen.stream else "",
        )
        return cls(model, name, call, seen, options, request, parts, missing_kernels, is_rehearsed)

    def __repr__(self) -> str:
        return f"Observed({self.parts['model class']} on {[shape for shape, _ in self.layouts]})"

    @property
    def layouts(self) -> list[Any]:
        return as_lists(self.call.layouts)

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        return arguments_of(self.model.forward, self.call)

    @cached_property
    def state(self) -> Snapshot:
        """What the watched code can read. The walk waits until it is needed, since a cached plan has its own."""
        return survey(self.model, self.call, [self.seen.watcher])

    @property
    def guards(self) -> Guards | None:
        """Of the state, once that has been walked."""
        return self.state.guards if "state" in vars(self) else None

    def operators(self, snapshot: Snapshot) -> Operators:
        if not (stream := self.seen.stream):
            return Operators(None, None)
        return Operators(stream.numbers_digest(), stream.wiring_digest(self.call.tensors, snapshot.tensors))

    def facts(self, snapshot: Snapshot) -> dict[str, Any]:
        """By which a later call finds the record of this one."""
        state = {"reads": snapshot.reads.to_json(), "state": snapshot.digest}
        return {**state, "layouts": self.layouts, "arguments": self.arguments}

    def result_form(self, snapshot: Snapshot) -> ResultForm:
        return ResultForm.of(self.seen.outcome, snapshot.seen, self.call)

    def without_result(self) -> Self:
        """For keeping after the call has returned, when its result is the caller's to change and to free."""
        kept = replace(self, seen=replace(self.seen, outcome=(None, ())))
        vars(kept)["state"] = self.state
        return kept

    def trace(self, earlier: Sequence[Layouts], sizes_may_vary: bool) -> "Traced":
        """Sizes that differ from the `earlier` calls' become dynamic."""
        call, stream = self.call, self.seen.stream
        operators = (stream.length if stream else _OPERATORS_IF_UNCOUNTED) * (2 if call.modes.grad else 1)
        # Under the lock, so that the wait for another model's trace is no part of what this one must account for.
        with tracing_lock, failures_contained("tracing"):
            limit = time_limited(limit_for(operators, bool(earlier)), self.parts["model class"])
            with attributes_kept(self.state.derived_weights), limit:
                captured = capture(self.model, call, self.seen, self.state, earlier, self.request)
        snapshot = captured.snapshot
        facts = {**self.operators(snapshot)._asdict(), **self.facts(snapshot), "counters": call.counters}
        facts |= {"dynamic": self.options.dynamic, "sizes may vary": sizes_may_vary}
        record = Record.of(self.parts, captured.plan, snapshot.value_digests(), **facts)
        return Traced(self, record, captured.plan, snapshot, captured.constants)


@dataclass(frozen=True, eq=False, repr=False)
class Traced:
    """A plan that has not been compared with the model on this call."""

    observed: Observed
    record: Record
    plan: Plan
    snapshot: Snapshot
    constants: dict[str, torch.Tensor]

    def __repr__(self) -> str:
        sizes = f"dynamic sizes {self.plan.examples}" if self.plan.examples else "fixed sizes"
        count = len(self.plan.subgraphs)
        return f"Traced({count} subgraph{'' if count == 1 else 's'} with {sizes}, of {self.observed})"

    def verify(self, router_for: RouterFor, may_put_off: bool = True) -> "Verified":
        """A precision is lowered only afterwards, so that the comparison is of the exact plan."""
        observed = self.observed
        form = observed.result_form(self.snapshot)
        binding = Binding(router_for(self.record["plan"], self.plan), self.snapshot, self.constants, form)
        if self.plan.training and may_put_off:
            # The caller holds this call's activations until its backward pass, and a comparison needs as many again.
            return Verified(self, form, is_put_off=True)
        with attributes_kept(self.snapshot.derived_weights):
            verify(observed.model, binding, observed.call, observed.seen, at_other_sizes=not self.record.is_verified)
        if not observed.options.precision or self.plan.training or self.record.has_choice:
            return Verified(replace(self, record=self.record.verified()), form)
        inputs = inputs_to_run_again(self.plan, observed.call, observed.seen)
        choice, distance = choosing.first_choice(
            self.plan,
            observed.options.precision,
            observed.model,
            observed.name,
            observed.call,
            inputs,
            binding.state or [],
            # A warm-up goes on to measure the code of each of these many plans, and that takes less time.
            simulates=not (observed.is_rehearsed and observed.call.modes.generating),
        )
        return Verified(replace(self, record=self.record.with_choice(choice), plan=choice.plan), form, distance)


@dataclass(frozen=True, eq=False, repr=False)
class Verified:
    """A plan that answers no call before it has agreed with the model."""

    traced: Traced
    form: ResultForm
    distance: Distance = UNMEASURED  # of a lowered plan from the exact one
    is_put_off: bool = False  # then the comparison is made just before the plan's first use

    def __repr__(self) -> str:
        return f"Verified({'at its first use, ' if self.is_put_off else ''}{self.traced})"

    @failures_contained("binding a plan")
    def bind(self, session: Session) -> "Bound":
        """Also keeps the plan in the cache."""
        traced, observed, record = self.traced, self.traced.observed, self.traced.record
        router = session.router_for(record["plan"], traced.plan, id(observed.model))
        binding = Binding(router, traced.snapshot, traced.constants, self.form)
        session.plans.keep(record)
        if self.is_put_off:
            binding.pending_check = partial(_verify_later, session.plans, record, observed.model)
        if observed.options.precision and (choice := record.choice()):
            keep = None if observed.options.cached_only else _ChoiceKeeper(session.plans, record)
            binding.precision = PrecisionMonitor(choice, self.distance, keep)
            binding.router.awaits_measurement = True
            if self.distance is not UNMEASURED:
                binding.precision.note_inputs(observed.call)
        return Bound(observed.call, binding, record["sizes may vary"])


@dataclass(frozen=True, eq=False, repr=False)
class Bound:
    """A plan that is joined to this model's weights and guards, and can answer calls."""

    call: Call
    binding: Binding
    sizes_may_vary: bool  # False: a trace with dynamic sizes has failed, now or in an earlier process

    def __repr__(self) -> str:
        plan = self.binding.router.plan
        return f"Bound(plan {plan.digest[:8]}, with {len(plan.weights)} weights)"


class _ChoiceKeeper:
    """Puts a new choice of precisions in the place of the cached one."""

    def __init__(self, plans: PlanCache, record: Record) -> None:
        self._plans, self._record = plans, record

    def __call__(self, choice: Choice) -> None:
        earlier, self._record = self._record, self._record.with_choice(choice)
        self._plans.remove(earlier)
        self._plans.keep(self._record)


def _verify_later(plans: PlanCache, record: Record, model: torch.nn.Module, binding: Binding, call: Call) -> None:
    try:
        verify(model, binding, call, None, at_other_sizes=not record.is_verified)
    except CaptureError:
        plans.remove(record)
        raise
    plans.keep(record.verified())


def _accelerators_of(model: torch.nn.Module, call: Call) -> str:
    """A trace holds the attention kernel that torch has chosen for that kind of device."""
    if torch.accelerator.current_accelerator() is None:
        return ""
    devices = {tensor.device for tensor in chain(call.tensors, model.parameters(), model.buffers())}
    return ", ".join(sorted({find_device(one).description() for one in devices if one.type not in ("cpu", "meta")}))


def as_lists(layouts: Layouts) -> list[Any]:
    """As a record has them."""
    return [[list(shape), list(strides)] for shape, strides in layouts]
