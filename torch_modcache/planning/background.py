"""When a trace leaves the caller's path, and what happens once it has ended."""

import contextlib
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from torch_modcache.backends import BaseBackend, resolve_backend
from torch_modcache.cache.plans import Record, Refusal
from torch_modcache.capture.dynamic import generalize, may_cover
from torch_modcache.checking.distance import UNMEASURED, Distance
from torch_modcache.compiler import process
from torch_modcache.compiler.sources import Origin
from torch_modcache.compiler.targets import backends_for, device_order, pinned_devices
from torch_modcache.devices import find_device
from torch_modcache.errors import CaptureError, Disturbed, failures_contained
from torch_modcache.executor.schedule import row_of
from torch_modcache.guards.call import Call
from torch_modcache.guards.reads import Reads
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.native.library import why_missing
from torch_modcache.options import Options
from torch_modcache.planning import forked_builds, tracing_process
from torch_modcache.planning.attempts import Attempts
from torch_modcache.planning.forked_builds import Outcomes, Requested
from torch_modcache.planning.functions import is_training
from torch_modcache.planning.rejection import Rejected
from torch_modcache.planning.stages import Traced, Verified
from torch_modcache.reporting.journal import Event, EventKind, Journal
from torch_modcache.reporting.subgraph import SubgraphReport
from torch_modcache.session.session import Session


def may_trace(session: Session, model: torch.nn.Module, call: Call) -> bool:
    """Only where the call would not wait for its code anyway, and need not raise what the trace finds."""
    options = session.options
    if not (options.background and session.may_fork) or options.strict or options.check:
        return False
    if session.is_warming_up and not session.end_of_gathering:
        return False
    if call.modes.deterministic or (call.modes.grad and is_training(model)):
        return False
    for device in [*device_order(options), *pinned_devices(options).values()] or [find_device("cpu")]:
        backend = next((one for one in backends_for(options, device) if not one.unavailable(device.target)), None)
        if not (backend and _builds_in_another_process(backend)):
            return False
    is_on_cpu = all(tensor.is_cpu for tensor in chain(call.tensors, model.parameters(), model.buffers()))
    return is_on_cpu and tracing_process.can_fork(call.modes.grad)


def _builds_in_another_process(backend: BaseBackend) -> bool:
    return not backend.embeds_weights and (process.can_isolate(backend) or not backend.generates_machine_code)


class _Findings(NamedTuple):
    """What the other process sends back."""

    record: Record | None  # of the plan, or of the refusal
    refusal: Refusal | None
    constants: dict[str, torch.Tensor]
    distance: Distance
    builds: Outcomes
    events: list[Event]
    traces: int
    seconds: float


class BackgroundTrace:
    """The stages from Observed to Verified, and the builds that need no compiler, in a forked copy of the process."""

    def __init__(self, attempts: Attempts, session: Session) -> None:
        """Raises OSError if it cannot fork."""
        observed = attempts.observed
        # Now, before the caller can change the model or the result.
        with failures_contained("making a plan"):
            self._form = observed.result_form(observed.state)
        self.observed, self._session = observed.without_result(), session
        self._requested: list[Requested] = []
        trace, follow_up = partial(_trace, attempts, session), partial(_store_and_compile, session, self._requested)
        self.task = tracing_process.start(trace, follow_up, session.end_of_gathering)
        session.journal.traces += 1
        # Those that the plan will have if all goes well.
        self._inputs, _ = generalize(observed.call.tensors, next(iter(attempts.dynamic), []))

    def may_cover(self, call: Call) -> bool:
        return may_cover(self._inputs, call.layouts)

    def rows(self, module: str) -> list[SubgraphReport]:
        """What the report shows, until a call or `wait` takes the plan in."""
        if not self.task.done():
            return [
                SubgraphReport(module or "forward", "cpu", "cpu", "eager", "", Origin.PENDING.value, 0, False, None)
            ]
        return [row_of(module, route, code, code.origin, copies_weights=False) for route, code in self._requested]

    def adopt(self) -> Verified | Rejected:
        """Once the task has a result. Raises Disturbed if the model is no longer as it was at the call."""
        findings, observed, journal = self.task.result(), self.observed, self._session.journal
        journal.traces += findings.traces - 1
        journal.trace_seconds += findings.seconds
        for event in findings.events:
            journal.note(EventKind(event.kind), event.reason, event.subgraph)
        if findings.refusal:
            return Rejected(observed, findings.refusal, observed.guards)
        record = findings.record
        assert record
        with failures_contained("making a plan"):
            snapshot = Snapshot(observed.model, observed.call.objects(), Reads(**record["reads"]))
            if not observed.state.guards.hold() or snapshot.digest != record["state"]:
                raise Disturbed
            traced = Traced(observed, record, record.plan, snapshot, findings.constants)
        return Verified(traced, self._form, findings.distance, is_put_off=not record.is_verified)


def _trace(attempts: Attempts, session: Session) -> _Findings:
    journal = Journal(warns=False)
    outcome = attempts.run(session.router_for, journal)
    account = journal.events(), journal.traces, journal.trace_seconds
    if isinstance(outcome, Rejected):
        return _Findings(outcome.record(), outcome.refusal, {}, UNMEASURED, {}, *account)
    if outcome.is_put_off:  # nobody holds the first call's activations here
        with contextlib.suppress(CaptureError):  # the program then compares again, and acts on that
            outcome = outcome.traced.verify(session.router_for, may_put_off=False)
    traced = outcome.traced
    builds = forked_builds.build_all(session.router_for(traced.record["plan"], traced.plan))
    return _Findings(traced.record, None, traced.constants, outcome.distance, builds, *account)


def _store_and_compile(session: Session, requested: list[Requested], findings: _Findings) -> None:
    """Needs no weights, so compiling starts even if the wrapper is idle, or gone."""
    if record := findings.record:
        session.plans.keep(record)
    if record and not record.refusal:
        requested += forked_builds.take_in(session.router_for(record["plan"], record.plan), findings.builds)


def start_compiler_early(options: Options, is_awaited: bool) -> None:
    inductor = resolve_backend("inductor")
    lacks_native = why_missing() or torch.cuda.is_initialized()
    is_first = options.backend == "inductor" or (options.backend == "auto" and lacks_native)
    if is_first and process.can_isolate(inductor) and not inductor.unavailable("cpu"):
        process.start_early(is_awaited)
