"""All that a wrapper knows about calls of one signature."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.executor.training import sized_plan_for
from torch_modcache.guards.call import Call
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.plan.plan import Layouts
from torch_modcache.planning.binding import Binding
from torch_modcache.planning.divider import Serve

_MOST_SIZES, _MOST_SIZES_WHILE_GENERATING = 512, 4
_MOST_EARLIER_CALLS = 16
_PATIENCE_GROWTH = 8
_CALLS_BETWEEN_LOOKUPS = 64


@dataclass
class Refused:
    reason: str
    guards: Guards | None
    patience: int  # calls to let pass before trying again
    divided: Serve | None  # serves the call partly compiled
    calls: int = 0

    def stands(self) -> bool:
        """Another try needs a change of state, and ever longer pauses, since some state changes on every call."""
        self.calls += 1
        return self.calls <= self.patience or (self.guards is not None and self.guards.hold())


class BoundPlan(NamedTuple):
    binding: Binding
    sized: SizedPlan


def kind_of(call: Call) -> Any:
    """What calls have in common that may differ in sizes, in Python values and in the structure of their arguments."""
    return call.kinds, call.modes, call.training


class Bindings:
    def __init__(self, call: Call) -> None:
        self.outline, self.leaves, self.autocast = call.parts.outline, call.parts.leaves, call.autocast
        self.counters, self.is_generating = call.counters, call.modes.generating
        self.kind, self._objects = kind_of(call), call.objects()
        self.all: list[Binding] = []
        self.plans_for_ranges: set[str] = set()  # the digests of those that have served other sizes than their own
        self.sized_plans: dict[Layouts, BoundPlan] = {}
        self.earlier: deque[Layouts] = deque(maxlen=_MOST_EARLIER_CALLS)
        self.refused: Refused | None = None
        self._refused_sizes: dict[Layouts, Refused] = {}
        self.sizes_may_vary = True
        self.latest_change = "the model"  # the state that last put a plan out of use
        self.waits_for_room = False  # whether the cache has no plan, and too many traces were under way for another

    def refuse(self, reason: str, guards: Guards | None, divided: Serve | None, least_patience: int = 0) -> None:
        patience = (self.refused.patience or 1) * _PATIENCE_GROWTH if self.refused else 0
        self.refused = Refused(reason, guards, max(patience, least_patience), divided)

    def refuse_sizes(self, layouts: Layouts, reason: str) -> None:
        """Until the cache is asked again. Other sizes may have plans there."""
        if len(self._refused_sizes) >= _MOST_SIZES:
            self._refused_sizes.clear()
        self._refused_sizes[layouts] = Refused(reason, None, _CALLS_BETWEEN_LOOKUPS, None)

    def refusal_for(self, layouts: Layouts) -> Refused | None:
        return next((one for one in (self.refused, self._refused_sizes.get(layouts)) if one and one.stands()), None)

    def drop(self, binding: Binding) -> None:
        binding.live = None
        self.all = [other for other in self.all if other is not binding]

    def covering(self, call: Call) -> BoundPlan | None:
        """A binding whose guards hold and whose plan covers the call."""
        for binding in self.all:
            sizes = binding.router.plan.sizes_for(call.layouts)
            if sizes is not None and (live := binding.live) and live.guards.hold():
                if self.is_generating and sizes != binding.router.plan.examples:
                    self.plans_for_ranges.add(binding.router.plan.digest)
                return self.remember(call, binding, sizes)
        return None

    def has_answer_for(self, layouts: Layouts) -> bool:
        """Whether a plan or a refusal covers these sizes, as far as is known without asking the guards."""
        if self.refused or ((bound := self.sized_plans.get(layouts)) and bound.binding.live):
            return True
        return any(binding.live for binding in self.all_for(layouts))

    def all_for(self, layouts: Layouts) -> list[Binding]:
        return [binding for binding in self.all if binding.router.plan.sizes_for(layouts) is not None]

    def reattach(self, model: torch.nn.Module, layouts: Layouts | None = None) -> None:
        """Walks the model afresh. New weights, or a value that has been changed back, need no new plan."""
        snapshots: dict[str, Snapshot] = {}
        for binding in self.all if layouts is None else self.all_for(layouts):
            reads = binding.reads
            if reads.digest not in snapshots:
                snapshots[reads.digest] = Snapshot(model, self._objects, reads)
            binding.attach(snapshots[reads.digest])

    def release_stale(self) -> None:
        """Lets go of weights that the model may no longer have."""
        for binding in self.all:
            if (live := binding.live) and not live.guards.hold():
                binding.live = None
        if self.refused and self.refused.guards and not self.refused.guards.hold():
            self.refused.guards = None

    def remember(self, call: Call, binding: Binding, sizes: dict[str, int]) -> BoundPlan:
        # Each token has sizes of its own. Keeping them all would set off a full garbage collection, which takes 0.1 s.
        if len(self.sized_plans) >= (_MOST_SIZES_WHILE_GENERATING if self.is_generating else _MOST_SIZES):
            self.sized_plans.clear()
        bound = self.sized_plans[call.layouts] = BoundPlan(binding, sized_plan_for(binding.router, sizes))
        return bound
