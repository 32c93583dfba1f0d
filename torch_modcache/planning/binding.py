"""A plan joined to one model's weights, and to the structure of its result."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch

from torch_modcache.errors import CaptureError
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.router import Router
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.executor.write_flags import note_modules
from torch_modcache.guards.call import Call
from torch_modcache.guards.changes import Assignments, Outcome, apply_changes, changes_in
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.guards.structure import Flattened, Unread, builder
from torch_modcache.guards.weight_hooks import DerivedWeight
from torch_modcache.precision.monitor import PrecisionMonitor


class Live(NamedTuple):
    guards: Guards
    state: list[torch.Tensor]  # the plan's weights and constants
    derived_weights: list[DerivedWeight]


class ResultForm(NamedTuple):
    """An outcome in eager, without its tensors. Its classes and leaves are reused, so no plan has to store them."""

    parts: Flattened
    changes_arguments: bool

    @classmethod
    def of(cls, outcome: Outcome, shared: Container[int], call: Call) -> "ResultForm":
        parts = Flattened(outcome, shared, call.parts.containers)
        parts.tensors, parts.containers = [], []
        return cls(parts, bool(changes_in(outcome)))


class Binding:
    def __init__(
        self, router: Router, snapshot: Snapshot, constants: dict[str, torch.Tensor], result: ResultForm
    ) -> None:
        plan, parts = router.plan, result.parts
        if parts.digest(set(map(int, plan.numbers))) != plan.result_digest:
            raise CaptureError("the traced result differs from eager's in its structure or in a Python value")
        if any(type(leaf) is Unread for leaf in parts.leaves):
            raise CaptureError("forward passes a tokenizer's encodings on")
        self.router = router
        # The objects in the result that outlive the call. Holding them in `leaves` keeps their ids theirs.
        self.shared = {id(leaf) for leaf in parts.leaves if id(leaf) in snapshot.seen}
        # In training, the plan is compared with the model just before its first use, and not at once.
        self.pending_check: Callable[[Binding, Call], None] | None = None
        self.precision: PrecisionMonitor | None = None  # if the plan has been lowered
        self.reads = snapshot.reads
        self._fingerprint = snapshot.digest, snapshot.set_orders
        self._constants = [constants[name] for name in plan.constants]
        self.changes_arguments = result.changes_arguments
        self.outline = parts.outline if self.changes_arguments else parts.outline[2][0]
        self.leaves, self._build = parts.leaves, builder(self.outline)
        self._assignments = Assignments.of(parts.outline, parts.leaves) if self.changes_arguments else None
        # A digest cannot tell these from their likes.
        self._pinned = [item for item in (*snapshot.opaque, *parts.leaves, *parts.classes) if id(item) in snapshot.seen]
        self._pinned += snapshot.library_callables
        self.live: Live | None = None
        self.attach(snapshot)

    @property
    def state(self) -> list[torch.Tensor] | None:
        return live.state if (live := self.live) else None

    def attach(self, snapshot: Snapshot) -> None:
        """Takes the model's present tensors if the rest of its state is as it was traced, and else lets go of all."""
        is_same_state = (snapshot.digest, snapshot.set_orders) == self._fingerprint
        if is_same_state and snapshot.identities().issuperset(map(id, self._pinned)):
            note_modules(snapshot.guards.instances)
            self.live = Live(
                snapshot.guards,
                [snapshot.tensors[path] for path in self.router.plan.weights] + self._constants,
                snapshot.derived_weights,
            )
        else:
            self.live = None

    def outcome(
        self, sized: SizedPlan, values: list[Any], containers: list[Any], caches: GrowingCaches | None = None
    ) -> Outcome:
        """`containers` are those among the call's arguments."""
        return self.outcome_with(sized.finish(values, caches), self._leaves_at(sized), containers)

    def answer(self, sized: SizedPlan, values: list[Any], containers: list[Any], caches: GrowingCaches | None) -> Any:
        """Makes the outcome's changes, and returns its result."""
        if self._assignments and self._assignments.fit(containers):
            return self._assignments.apply(sized.finish(values, caches), self._leaves_at(sized), containers)
        return apply_changes(self.outcome(sized, values, containers, caches))

    def _leaves_at(self, sized: SizedPlan) -> list[Any]:
        if not sized.numbers:
            return self.leaves
        return [sized.numbers.get(position, leaf) for position, leaf in enumerate(self.leaves)]

    def outcome_with(self, tensors: list[torch.Tensor], leaves: list[Any], containers: list[Any]) -> Outcome:
        built = self._build(tensors, leaves, containers)
        return built if self.changes_arguments else (built, ())
