"""The first call of each kind, which runs on the plain model and is watched."""

import contextlib
import gc
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_modcache.guards.call import Call
from torch_modcache.guards.changes import Outcome, outcome_of
from torch_modcache.guards.reads import Reads
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.guards.stream import Stream, can_stream
from torch_modcache.guards.watcher import Watcher
from torch_modcache.process.garbage import collection_paused


@dataclass
class Observation:
    """An eager call, and what was seen of it."""

    outcome: Outcome
    watcher: Watcher
    stream: Stream | None
    positions: dict[int, torch.Tensor]  # the inputs that are one integer, as they were before the call


def observe(model: torch.nn.Module, call: Call) -> Observation:
    watcher, stream = Watcher(), Stream() if can_stream(model) else None
    positions = {
        n: one.clone() for n, one in enumerate(call.tensors) if one.numel() == 1 and not one.is_floating_point()
    }
    # This call's garbage holds real tensors, so it is left to wait only if a callback would be seen.
    pause = collection_paused() if gc.callbacks else contextlib.nullcontext()
    with pause, stream or contextlib.nullcontext(), watcher.watching():
        outcome = outcome_of(model.forward, call.args, call.kwargs, call.parts.containers)
    return Observation(outcome, watcher, stream, positions)


def survey(model: torch.nn.Module, call: Call, watchers: Sequence[Watcher]) -> Snapshot:
    """A snapshot of what the watched code can read."""
    first = Snapshot(model, call.objects(), Reads.of(watchers))
    reads = Reads.of(watchers, first.reached_code, first.getter_names)
    return first if reads == first.reads else Snapshot(model, call.objects(), reads)
