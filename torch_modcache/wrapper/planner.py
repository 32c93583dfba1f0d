"""Finds the plan for an observed call in the cache, or makes one, and says why it had to."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import torch

from torch_modcache.backends import resolve_backend
from torch_modcache.cache.plans import PlanCache, Record, plan_parts
from torch_modcache.capture.capture import capture
from torch_modcache.compiler import process
from torch_modcache.compiler.targets import for_training
from torch_modcache.digests import changed_parts
from torch_modcache.errors import CaptureError, Disturbed, NeedsInterpreter, failures_contained
from torch_modcache.guards.call import Call
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.observation import Observation, survey
from torch_modcache.guards.reads import Reads
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.plan.plan import Layouts
from torch_modcache.plan.symbols import tracing_lock
from torch_modcache.reporting.journal import EventKind
from torch_modcache.wrapper.binding import Binding
from torch_modcache.wrapper.placement import placement_request
from torch_modcache.wrapper.session import Session
from torch_modcache.wrapper.verify import verify

_MOST_NAMED = 3


class Planner:
    """Serves one miss."""

    def __init__(self, model: torch.nn.Module, name: str, call: Call, seen: Observation, session: Session) -> None:
        self._model, self._call, self._seen = model, call, seen
        self._plans, self._router_for, self._journal = session.plans, session.router_for, session.journal
        trains = torch.is_grad_enabled() and any(t.requires_grad for t in chain(call.tensors, model.parameters()))
        self._request, placement = placement_request(for_training(session.options) if trains else session.options, name)
        self._expects_to_compile = session.options.backend in ("auto", "inductor")
        stream = seen.stream
        self._parts = plan_parts(
            type(model).__qualname__,
            **call.key_parts(),
            placement=placement,
            operators=stream.calls_digest() if stream else "",
        )
        self._numbers = stream.numbers_digest() if stream else None
        self._layouts = _as_lists(call.layouts)
        self._snapshots: dict[str, Snapshot] = {}
        self.guards: Guards | None = None  # of the state that a failed capture saw

    def bind(self, earlier: Sequence[Layouts] | None) -> Binding:
        """`earlier` has the sizes of this wrapper's other calls of the same kind, past or foreseen. None: keep the
        sizes fixed. Whatever goes wrong, the error is a CaptureError or Disturbed."""
        try:
            with failures_contained("making a plan"):
                return self._bind(earlier)
        except CaptureError as error:
            # The trace's own writes have been undone, so these are another thread's.
            if self.guards and not isinstance(error, NeedsInterpreter) and self.guards.changes():
                raise Disturbed from None
            raise

    def _bind(self, earlier: Sequence[Layouts] | None) -> Binding:
        self._call.require_undisturbed()
        may_vary, earlier = earlier is not None, list(earlier or ())
        for record in self._plans.matching(self._parts):
            snapshot = self._snapshot_for(record)
            if snapshot.digest == record["state"]:
                if binding := self._reuse(record, snapshot):
                    return binding
                earlier.append(record["layouts"])
        self._journal.note(EventKind.MISS, self._explain())
        if self._expects_to_compile and not any(self._plans.of_same_class(self._parts)):
            _start_compiler_early()
        return self._trace([layouts for layouts in earlier if may_vary and _as_lists(layouts) != self._layouts])

    def _snapshot_for(self, record: Record) -> Snapshot:
        reads = Reads(**record["reads"])
        if reads.digest not in self._snapshots:
            self._snapshots[reads.digest] = Snapshot(self._model, self._call.objects(), reads)
        return self._snapshots[reads.digest]

    def _reuse(self, record: Record, snapshot: Snapshot) -> Binding | None:
        plan, stream = record.plan, self._seen.stream
        constants = stream.constants() if stream and plan.constants else {}
        same_sizes = record["layouts"] == self._layouts
        if same_sizes and (record["numbers"], record["wiring"]) != (self._numbers, self._wiring(snapshot)):
            return None
        if plan.sizes_for(self._call.layouts) is None or not constants.keys() >= set(plan.constants):
            return None
        try:
            binding = Binding(
                self._router_for(record["plan"], plan), snapshot, constants, self._call, self._seen.outcome
            )
            # At other sizes the operators' constants are others too, so the stream cannot vouch for them.
            if same_sizes and stream and record.is_verified:
                self._plans.keep(record)
            else:
                self._verify(binding, record)
        except CaptureError:
            return None
        return binding

    def _wiring(self, snapshot: Snapshot) -> str | None:
        stream = self._seen.stream
        return stream.wiring_digest(self._call.tensors, snapshot.tensors) if stream else None

    def _trace(self, earlier: list[Layouts]) -> Binding:
        try:
            return self._trace_and_verify(earlier)
        except CaptureError as error:
            if not earlier or isinstance(error, NeedsInterpreter):
                raise
            self._journal.note(EventKind.MISS, f"sizes stay fixed, because with dynamic ones {error}")
        return self._trace_and_verify([])

    def _trace_and_verify(self, earlier: list[Layouts]) -> Binding:
        model, call, seen = self._model, self._call, self._seen
        self._journal.traces += 1
        # Under the lock, so that the wait for another model's trace is no part of what this one must account for.
        with tracing_lock, failures_contained("tracing"):
            before = survey(model, call, [seen.watcher])
            self.guards = before.guards
            captured = capture(model, call, seen, before, earlier, self._request)
        plan, snapshot = captured.plan, captured.snapshot
        binding = Binding(self._router_for(plan.digest, plan), snapshot, captured.constants, call, seen.outcome)
        facts: dict[str, Any] = {"reads": snapshot.reads.to_json(), "state": snapshot.digest, "numbers": self._numbers}
        facts |= {"layouts": self._layouts, "wiring": self._wiring(snapshot)}
        self._verify(binding, Record.of(self._parts, plan, snapshot.value_digests(), **facts))
        return binding

    def _verify(self, binding: Binding, record: Record) -> None:
        """Keeps the record if the plan agrees with the model."""
        if binding.router.plan.training:
            # The caller holds this call's activations until its backward pass, and a comparison needs as many again.
            binding.pending_check = partial(_verify_later, self._plans, record, self._model)
            self._plans.keep(record)
        else:
            verify(self._model, binding, self._call, self._seen, at_other_sizes=not record.is_verified)
            self._plans.keep(record.verified())

    def _explain(self) -> str:
        """Names what sets this call apart from the closest cached one."""
        records = list(self._plans.of_same_class(self._parts))
        if not records:
            return f"no plan is cached for {self._parts['model class']}"
        records.sort(key=lambda record: len(set(changed_parts(record["parts"], self._parts)) - {"operators"}))
        differences = [self._differences(record) for record in records[:_MOST_NAMED]]
        closest = min(filter(None, differences), key=len, default=None)
        if closest is None:
            return "the cached plan needs tensor constants that only a trace provides, or no longer matches eager"
        more = f" and {len(closest) - _MOST_NAMED} more" if len(closest) > _MOST_NAMED else ""
        return f"changed: {', '.join(closest[:_MOST_NAMED])}{more}"

    def _differences(self, record: Record) -> list[str]:
        parts = changed_parts(record["parts"], self._parts)
        if "plan format" in parts:
            return parts
        found = [part for part in parts if part != "operators"]
        snapshot = self._snapshot_for(record)
        if snapshot.digest != record["state"]:
            found += changed_parts(record.value_digests(), snapshot.value_digests())
        if record["layouts"] != self._layouts:
            pairs: Any = zip_longest(record["layouts"], self._layouts, fillvalue=[[]])
            old, new = next(pair for pair in pairs if pair[0] != pair[1])
            found.append(f"input sizes or strides ({old[0]} to {new[0]})")
        # Any other change shows in the operators too, so they are named only when nothing else is.
        same_operators = not parts and (record["numbers"], record["wiring"]) == (self._numbers, self._wiring(snapshot))
        return found or ([] if same_operators else ["operators"])


def _start_compiler_early() -> None:
    inductor = resolve_backend("inductor")
    if process.can_isolate(inductor) and not inductor.unavailable("cpu"):
        process.start_early()


def _verify_later(plans: PlanCache, record: Record, model: torch.nn.Module, binding: Binding, call: Call) -> None:
    try:
        verify(model, binding, call, None, at_other_sizes=not record.is_verified)
    except CaptureError:
        plans.remove(record)
        raise
    plans.keep(record.verified())


def _as_lists(layouts: Layouts) -> list[Any]:
    return [[list(shape), list(strides)] for shape, strides in layouts]
