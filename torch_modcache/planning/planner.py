"""Finds the plan for an observed call in the cache, or makes one."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from torch_modcache.cache.plans import PlanCache, Record, Refusal, plan_parts
from torch_modcache.capture.capture import capture
from torch_modcache.capture.dynamic import differing_everywhere
from torch_modcache.capture.time_limit import limit_for, time_limited
from torch_modcache.checking.choice import Choice
from torch_modcache.checking.distance import UNMEASURED, Distance
from torch_modcache.compiler.targets import for_training
from torch_modcache.devices import find_device
from torch_modcache.digests import changed_parts
from torch_modcache.errors import CaptureError, Disturbed, NeedsInterpreter, NeedsPython, failures_contained
from torch_modcache.guards.arguments import Argument, arguments_of
from torch_modcache.guards.call import Call
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.locations import Location, location_of
from torch_modcache.guards.observation import Observation, survey
from torch_modcache.guards.reads import Reads
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.guards.weight_hooks import attributes_kept
from torch_modcache.plan.plan import Layouts
from torch_modcache.planning.binding import Binding, ResultForm
from torch_modcache.planning.misses import Miss
from torch_modcache.planning.placement import placement_request
from torch_modcache.planning.verify import inputs_to_run_again, verify
from torch_modcache.precision import first_choice as precision
from torch_modcache.precision.monitor import PrecisionMonitor
from torch_modcache.reporting.journal import Event, EventKind, Journal
from torch_modcache.reporting.torch_logs import tracer_logs_dropped
from torch_modcache.session.session import Session
from torch_modcache.symbolic.symbols import tracing_lock

_KINDS_OF_REFUSAL: dict[str, type[CaptureError]] = {
    kind.__name__: kind for kind in (NeedsInterpreter, NeedsPython, CaptureError)
}
_OPERATORS_IF_UNCOUNTED = 1000


class Findings(NamedTuple):
    """What a trace in another process sends back."""

    record: Record | None  # of the plan, or of the refusal
    refusal: Refusal | None
    constants: dict[str, torch.Tensor]
    events: list[Event]
    traces: int
    seconds: float
    distance: Distance  # of a lowered plan, on the traced call


class Planner:
    """Serves one miss. Whatever goes wrong in it, the error is a CaptureError or Disturbed."""

    def __init__(self, model: torch.nn.Module, name: str, call: Call, seen: Observation, session: Session) -> None:
        self._model, self.call, self._seen, self._options = model, call, seen, session.options
        self._plans, self._router_for, self._journal = session.plans, session.router_for, session.journal
        trains = torch.is_grad_enabled() and any(t.requires_grad for t in chain(call.tensors, model.parameters()))
        options = for_training(session.options) if trains else session.options
        self._name, self._precision = name, options.precision
        if session.options.precision and trains:
            message = "precision is not lowered while gradients are on; call the model inside torch.no_grad()"
            self._journal.warn_once("precision", message)
        self._request, placement = placement_request(options, name)
        stream = seen.stream
        self.parts = plan_parts(
            type(model).__qualname__,
            **call.key_parts(),
            **precision.key_parts(self._precision, model, name),
            placement=placement,
            accelerators=_accelerators_of(model, call),
            operators=stream.calls_digest() if stream else "",
        )
        self._numbers = stream.numbers_digest() if stream else None
        self._layouts = _as_lists(call.layouts)
        self._snapshots: dict[str, Snapshot] = {}
        self._cached_layouts: list[Layouts] = []  # of plans for the same state that do not cover the call
        self._constants: dict[str, torch.Tensor] = {}
        self._distance = UNMEASURED
        self._record: Record | None = None
        self._refusal: Refusal | None = None
        self._result_form: ResultForm | None = None
        self.guards: Guards | None = None  # of the state that the call left, if no plan has come of it yet
        self.sizes_may_vary = True  # False: a trace with dynamic sizes has failed, now or in an earlier process

    @property
    def leaves_fast_path(self) -> bool:
        """Torch's own attention modules give other values at padding once Dynamo has them."""
        return self._seen.stream is None and not self.call.modes.grad

    def cached(self) -> Binding | None:
        """Raises the CaptureError of an earlier trace, if that has shown the call to be no graph."""
        with self._failures_explained():
            self.call.require_undisturbed()
            refused = None
            for record in self._candidates():
                snapshot = self._snapshot_for(record)
                if snapshot.digest != record["state"]:
                    continue
                if refusal := record.refusal:
                    # The other failures can have passing causes, such as a lack of memory.
                    if refusal.kind != CaptureError.__name__ or self._options.cached_only:
                        refused = record
                    continue
                self.sizes_may_vary &= record["sizes may vary"]
                is_too_fixed = self._options.dynamic and not (record["dynamic"] or self._options.cached_only)
                if not is_too_fixed and (binding := self._reuse(record, snapshot)):
                    return binding
                self._cached_layouts.append(record["layouts"])
        if refused and refused.refusal:
            self.guards = self._snapshot_for(refused).guards
            raise self._error_of(refused.refusal)
        return None

    def explain_miss(self) -> str:
        with self._failures_explained():
            miss = Miss(self.parts, self._layouts, self._arguments, self._snapshot_for, self._has_same_operators)
            return miss.explained(self._plans.of_same_class(self.parts))

    def attempts(self, earlier: Sequence[Layouts] | None) -> list[list[Layouts]]:
        """For each trace to try, the calls whose differences from this one it makes dynamic.

        `earlier` has the sizes of this wrapper's other calls of the same kind, past or foreseen. None: fix the sizes.
        """
        self.sizes_may_vary &= earlier is not None
        if earlier is None or not self.sizes_may_vary:
            return [[]]
        others = [layouts for layouts in (*earlier, *self._cached_layouts) if _as_lists(layouts) != self._layouts]
        all_may_vary = self._options.dynamic or self.call.modes.generating
        widest = [[*others, differing_everywhere(self.call.tensors)]] if all_may_vary else []
        return [*widest, *([others] if others else []), []]

    def trace(self, attempts: list[list[Layouts]]) -> Binding:
        try:
            with self._failures_explained(), tracer_logs_dropped(), self._journal.timing_a_trace():
                return self._first_that_works(attempts)
        except CaptureError:
            self._keep_refusal()
            raise

    def prepare_to_adopt(self) -> None:
        """Notes what `adopt` will need, before the caller can change the model or the result."""
        with self._failures_explained():
            before = self._before
            self.guards = before.guards
            self._result_form = ResultForm.of(self._seen.outcome, before.seen, self.call)

    def forget_result(self) -> None:
        self._seen.outcome = (None, ())

    def trace_for_another_process(self, attempts: list[list[Layouts]]) -> Findings:
        self._plans, self._journal = PlanCache(None), Journal(warns=False)
        with contextlib.suppress(CaptureError):
            binding = self.trace(attempts)
            if binding.pending_check and self._record:
                # Nobody holds the first call's activations here, so the comparison need not wait.
                with contextlib.suppress(CaptureError):  # the program then makes it again, and acts on it
                    verify(self._model, binding, self.call, self._seen, at_other_sizes=True)
                    self._record = self._record.verified()
        journal = self._journal
        return Findings(
            self._record,
            self._refusal,
            self._constants,
            journal.events(),
            journal.traces,
            journal.trace_seconds,
            self._distance,
        )

    def adopt(self, findings: Findings) -> Binding:
        """Ends as `trace` would have."""
        if findings.refusal:
            raise self._error_of(findings.refusal)
        record = findings.record
        assert record and self.guards and self._result_form
        with self._failures_explained():
            self.sizes_may_vary &= record["sizes may vary"]
            snapshot = Snapshot(self._model, self.call.objects(), Reads(**record["reads"]))
            if not self.guards.hold() or snapshot.digest != record["state"]:
                raise Disturbed
            router = self._router_for(record["plan"], record.plan)
            binding = Binding(router, snapshot, findings.constants, self._result_form)
            if not record.is_verified:
                binding.pending_check = partial(_verify_later, self._plans, record, self._model)
            self._monitor_precision(binding, record, findings.distance)
            return binding

    def located(self, error: CaptureError) -> CaptureError:
        """The same error, with the line of the user's code that is behind it."""
        kind = next(name for name, kind in _KINDS_OF_REFUSAL.items() if isinstance(error, kind))
        self._refusal = Refusal(kind, str(error), location_of(error, self._model.forward, self._seen.watcher))
        return self._error_of(self._refusal)

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            with failures_contained("making a plan"):
                yield
        except CaptureError as error:
            # The trace's own writes have been undone, so these are another thread's.
            with contextlib.suppress(CaptureError), failures_contained("looking for changes"):
                if self.guards and not isinstance(error, NeedsInterpreter) and self.guards.changes():
                    raise Disturbed from None
            raise self.located(error) from error

    def _error_of(self, refusal: Refusal) -> CaptureError:
        place = refusal.location and Location(*refusal.location).shown(self._seen.watcher)
        return _KINDS_OF_REFUSAL[refusal.kind](f"{refusal.reason}, at {place}" if place else refusal.reason)

    def _candidates(self) -> Iterator[Record]:
        yield from self._plans.matching(self.parts)
        if self._options.cached_only:
            # Eager may skip an operator for some values, as transformers does for a mask of ones. No trace can tell
            # whether the plan is the same, so it is compared with eager.
            records = self._plans.of_same_class(self.parts)
            yield from (record for record in records if changed_parts(record["parts"], self.parts) == ["operators"])

    def _snapshot_for(self, record: Record) -> Snapshot:
        reads = Reads(**record["reads"])
        if reads.digest not in self._snapshots:
            self._snapshots[reads.digest] = Snapshot(self._model, self.call.objects(), reads)
        return self._snapshots[reads.digest]

    def _reuse(self, record: Record, snapshot: Snapshot) -> Binding | None:
        plan, stream = record.plan, self._seen.stream
        constants = stream.constants() if stream and plan.constants else {}
        is_same_call = record["layouts"] == self._layouts and record["parts"] == self.parts
        if is_same_call and not self._has_same_operators(record, snapshot):
            return None
        if plan.sizes_for(self.call.layouts) is None or not constants.keys() >= set(plan.constants):
            return None
        try:
            binding = self._bind(record["plan"], plan, snapshot, constants)
            # At other sizes the operators' constants are others too, so the stream cannot vouch for them.
            if is_same_call and stream and record.is_verified:
                self._plans.keep(record)
            else:
                self._verify(binding, record, snapshot)
        except CaptureError:
            return None
        self._monitor_precision(binding, record, UNMEASURED)
        return binding

    def _monitor_precision(self, binding: Binding, record: Record, distance: Distance) -> None:
        if self._precision and (choice := record.choice()):
            keep = None if self._options.cached_only else _ChoiceKeeper(self._plans, record)
            binding.precision = PrecisionMonitor(choice, distance, keep)
            binding.router.awaits_measurement = True
            if distance is not UNMEASURED:
                binding.precision.note_inputs(self.call)

    def _bind(self, digest: str, plan: Any, snapshot: Snapshot, constants: dict[str, torch.Tensor]) -> Binding:
        form = ResultForm.of(self._seen.outcome, snapshot.seen, self.call)
        return Binding(self._router_for(digest, plan), snapshot, constants, form)

    def _has_same_operators(self, record: Record, snapshot: Snapshot) -> bool:
        return bool((record["numbers"], record["wiring"]) == (self._numbers, self._wiring(snapshot)))

    def _wiring(self, snapshot: Snapshot) -> str | None:
        stream = self._seen.stream
        return stream.wiring_digest(self.call.tensors, snapshot.tensors) if stream else None

    @cached_property
    def _arguments(self) -> dict[str, Argument]:
        return arguments_of(self._model.forward, self.call)

    @cached_property
    def _before(self) -> Snapshot:
        return survey(self._model, self.call, [self._seen.watcher])

    def _first_that_works(self, attempts: list[list[Layouts]]) -> Binding:
        for earlier in attempts[:-1]:
            try:
                return self._trace_and_verify(earlier)
            except CaptureError as error:
                if isinstance(error, NeedsInterpreter):
                    raise
                failure = self.located(error)
        if attempts[:-1]:
            self.sizes_may_vary = False
        binding = self._trace_and_verify(attempts[-1])
        if attempts[:-1]:
            self._journal.note(EventKind.MISS, f"sizes stay fixed, because with dynamic ones {failure}")
        return binding

    def _trace_and_verify(self, earlier: list[Layouts]) -> Binding:
        model, call, seen = self._model, self.call, self._seen
        self._journal.traces += 1
        self._refusal = None
        operators = (seen.stream.length if seen.stream else _OPERATORS_IF_UNCOUNTED) * (2 if call.modes.grad else 1)
        # Under the lock, so that the wait for another model's trace is no part of what this one must account for.
        with tracing_lock, failures_contained("tracing"):
            before = self._before
            self.guards = before.guards
            limit = time_limited(limit_for(operators, bool(earlier)), self.parts["model class"])
            with attributes_kept(before.derived_weights), limit:
                captured = capture(model, call, seen, before, earlier, self._request)
        plan, snapshot = captured.plan, captured.snapshot
        binding = self._bind(plan.digest, plan, snapshot, captured.constants)
        facts: dict[str, Any] = {"numbers": self._numbers, "wiring": self._wiring(snapshot), **self._facts(snapshot)}
        facts |= {"dynamic": self._options.dynamic, "sizes may vary": self.sizes_may_vary, "counters": call.counters}
        self._constants = captured.constants
        if self._precision and not plan.training:
            choice, self._distance = self._verified_and_lowered(binding, snapshot)
            plan = choice.plan
            binding = self._bind(plan.digest, plan, snapshot, captured.constants)
            self._record = Record.of(self.parts, plan, snapshot.value_digests(), choice, **facts).verified()
            self._plans.keep(self._record)
            self._monitor_precision(binding, self._record, self._distance)
        else:
            self._verify(binding, Record.of(self.parts, plan, snapshot.value_digests(), **facts), snapshot)
        return binding

    def _verified_and_lowered(self, binding: Binding, snapshot: Snapshot) -> tuple[Choice, Distance]:
        """The plan is compared with the model while it is still exact."""
        plan, call = binding.router.plan, self.call
        with attributes_kept(snapshot.derived_weights):
            verify(self._model, binding, call, self._seen, at_other_sizes=True)
        inputs = inputs_to_run_again(plan, call, self._seen)
        return precision.first_choice(plan, self._precision, self._model, self._name, call, inputs, binding.state or [])

    def _facts(self, snapshot: Snapshot) -> dict[str, Any]:
        state = {"reads": snapshot.reads.to_json(), "state": snapshot.digest}
        return {**state, "layouts": self._layouts, "arguments": self._arguments}

    def _verify(self, binding: Binding, record: Record, snapshot: Snapshot) -> None:
        """Keeps the record if the plan agrees with the model."""
        if binding.router.plan.training:
            # The caller holds this call's activations until its backward pass, and a comparison needs as many again.
            binding.pending_check = partial(_verify_later, self._plans, record, self._model)
        else:
            with attributes_kept(snapshot.derived_weights):
                verify(self._model, binding, self.call, self._seen, at_other_sizes=not record.is_verified)
            record = record.verified()
        self._plans.keep(record)
        self._record = record

    def _keep_refusal(self) -> None:
        """So that a warm start can go straight to the model's parts."""
        if (refusal := self._refusal) and self.guards:
            if refusal.kind == CaptureError.__name__:  # its text may quote a value of the user's
                refusal = refusal._replace(reason="its trace failed when the cache was filled")
            self._record = Record.of_refusal(self.parts, refusal, **self._facts(self._before))
            self._plans.keep(self._record)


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


def _as_lists(layouts: Layouts) -> list[Any]:
    return [[list(shape), list(strides)] for shape, strides in layouts]
