"""From an eager call to a plan: watch it, trace it, and make sure that tracing changed nothing."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_modcache.capture.call import Call
from torch_modcache.capture.changes import Outcome, outcome_of
from torch_modcache.capture.dynamic import generalize
from torch_modcache.capture.reads import Reads
from torch_modcache.capture.snapshot import Snapshot
from torch_modcache.capture.stream import Stream, can_stream, tensor_digest
from torch_modcache.capture.trace_builtins import builtins_replaced
from torch_modcache.capture.watcher import TraceWatcher, Watcher
from torch_modcache.errors import CaptureError, Disturbed, NeedsInterpreter
from torch_modcache.plan.place import Wishes
from torch_modcache.plan.plan import Layouts, Plan
from torch_modcache.plan.split import split
from torch_modcache.plan.symbols import tracing_lock


@dataclass
class Observation:
    """An eager call, and what was seen of it."""

    outcome: Outcome
    watcher: Watcher
    stream: Stream | None
    positions: dict[int, torch.Tensor]  # the inputs that are one integer, as they were before the call


@dataclass
class Captured:
    plan: Plan
    snapshot: Snapshot
    constants: dict[str, torch.Tensor]


def observe(model: torch.nn.Module, call: Call) -> Observation:
    watcher, stream = Watcher(), Stream() if can_stream(model) else None
    positions = {
        n: one.clone() for n, one in enumerate(call.tensors) if one.numel() == 1 and not one.is_floating_point()
    }
    with stream or contextlib.nullcontext(), watcher.watching():
        outcome = outcome_of(model.forward, call.args, call.kwargs, call.parts.containers)
    return Observation(outcome, watcher, stream, positions)


def survey(model: torch.nn.Module, call: Call, watchers: Sequence[Watcher]) -> Snapshot:
    """A snapshot of what the watched code can read."""
    first = Snapshot(model, call.objects(), Reads.of(watchers))
    reads = Reads.of(watchers, first.reached_code, first.getter_names)
    return first if reads == first.reads else Snapshot(model, call.objects(), reads)


def capture(
    model: torch.nn.Module, call: Call, seen: Observation, before: Snapshot, earlier: Sequence[Layouts], wishes: Wishes
) -> Captured:
    """Sizes that differ from the `earlier` calls' become dynamic."""
    # These load much of torch's compiler stack.
    from torch_modcache.capture.backward import add_backward
    from torch_modcache.capture.trace import trace

    if before.iterators:
        raise NeedsInterpreter(f"forward can advance an iterator ({before.iterators[0]})")
    watcher = TraceWatcher(model, seen.watcher)
    specs, examples = generalize(call.tensors, earlier)
    with tracing_lock:
        try:
            with builtins_replaced(seen.watcher, bool(examples)):
                traced = trace(model, call, specs, examples, watcher, before.seen, seen.outcome)
        finally:
            written = [change for change in before.guards.changes() if watcher.writes.explain(change)]
            for change in written:
                if change.undo:
                    change.undo()
        if written:
            raise NeedsInterpreter(f"forward changes Python state on every call ({written[0].path})")

        snapshot = survey(model, call, [seen.watcher, watcher])
        if before.guards.changes():
            raise Disturbed
        paths = {id(tensor): path for path, tensor in snapshot.tensors.items()}
        if any(id(tensor) not in paths for _, tensor in traced.weights):
            raise CaptureError("forward uses a tensor that no attribute, global or closure leads to")
        constants = [(tensor_digest(tensor), tensor) for _, tensor in traced.constants]
        plan, checkpointed = split(
            traced, [paths[id(tensor)] for _, tensor in traced.weights], [name for name, _ in constants], wishes
        )
        sources = [*call.tensors, *(tensor for _, tensor in traced.weights)]
        trainable = [value for value, tensor in enumerate(sources) if tensor.requires_grad]
        if torch.is_grad_enabled() and (trainable or any(traced.differentiable)):
            plan = add_backward(plan, traced, trainable, checkpointed, watcher)
    return Captured(plan, snapshot, dict(constants))
