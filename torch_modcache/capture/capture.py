"""From an observed call to a plan: traces it, splits it, and makes sure that tracing changed nothing."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from torch_modcache.capture.dynamic import generalize
from torch_modcache.capture.memoized import memoized_tensors_recomputed
from torch_modcache.capture.trace_builtins import builtins_replaced
from torch_modcache.capture.watcher import TraceWatcher
from torch_modcache.errors import CaptureError, Disturbed, NeedsInterpreter, NeedsPython, StateChanges
from torch_modcache.guards.call import Call
from torch_modcache.guards.guards import Change
from torch_modcache.guards.observation import Observation, survey
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.guards.stream import tensor_digest
from torch_modcache.passes.appends import plan_with, with_appends
from torch_modcache.passes.place import PlacementRequest
from torch_modcache.passes.split import split
from torch_modcache.plan.plan import Layouts, Plan
from torch_modcache.process.patches import undone_afterwards
from torch_modcache.symbolic.symbols import tracing_lock


@dataclass
class Captured:
    plan: Plan
    snapshot: Snapshot
    constants: dict[str, torch.Tensor]


def capture(
    model: torch.nn.Module,
    call: Call,
    seen: Observation,
    before: Snapshot,
    earlier: Sequence[Layouts],
    request: PlacementRequest,
) -> Captured:
    """Sizes that differ from the `earlier` calls' become dynamic."""
    # These load much of torch's compiler stack.
    from torch_modcache.capture.backward import add_backward
    from torch_modcache.capture.trace import trace

    _require_watchable(before)
    call.require_attributes_unread(before.reads)
    watcher = TraceWatcher(model)
    specs, examples = generalize(call.tensors, earlier)
    written: list[Change] = []

    def undo_writes() -> None:
        written.extend(filter(watcher.writes.explain, before.guards.changes()))
        for change in written:
            if change.undo:
                change.undo()

    with tracing_lock:
        with (
            _kept_from_dynamo(seen, before) if not examples else contextlib.nullcontext(),
            undone_afterwards(undo_writes),
            builtins_replaced(seen.watcher, bool(examples)),
            memoized_tensors_recomputed(before.guards),
        ):
            traced = trace(model, call, specs, examples, watcher, before.seen, seen.outcome)
        if written:
            raise StateChanges("on every call", written[0].path)

        snapshot = survey(model, call, [seen.watcher, watcher])
        if before.guards.changes():
            raise Disturbed
        _require_watchable(snapshot)
        call.require_attributes_unread(snapshot.reads)
        paths = {id(tensor): path for path, tensor in snapshot.tensors.items()}
        if any(id(tensor) not in paths for _, tensor in traced.weights):
            raise CaptureError("forward uses a tensor that no attribute, global or closure leads to")
        constants = [(tensor_digest(tensor), tensor) for _, tensor in traced.constants]
        traced, appends = with_appends(traced) if call.modes.generating else (traced, [])
        plan, checkpointed = split(
            traced, [paths[id(tensor)] for _, tensor in traced.weights], [name for name, _ in constants], request
        )
        plan = plan_with(plan, appends) if appends else plan
        sources = [*call.tensors, *(tensor for _, tensor in traced.weights)]
        trainable = [value for value, tensor in enumerate(sources) if tensor.requires_grad]
        if torch.is_grad_enabled() and (trainable or any(traced.differentiable)):
            plan = add_backward(plan, traced, trainable, checkpointed, watcher)
    return Captured(plan, snapshot, dict(constants))


@contextlib.contextmanager
def _kept_from_dynamo(seen: Observation, before: Snapshot) -> Iterator[None]:
    """A forward that is not one graph may go to Dynamo, unless it reads what Dynamo would take for a constant."""
    try:
        yield
    except NeedsPython as error:
        missed = seen.watcher.questions.unwatchable or next(iter(before.missed_by_dynamo), None)
        if missed and not isinstance(error, NeedsInterpreter):
            raise NeedsInterpreter(f"{error}, and uses state that Dynamo cannot watch ({missed})") from error
        raise


def _require_watchable(snapshot: Snapshot) -> None:
    if snapshot.unwatchable:
        raise NeedsInterpreter(f"forward {snapshot.unwatchable[0]}")
