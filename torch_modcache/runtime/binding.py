"""A program joined to one model's weights, and to the structure of its result."""

from collections.abc import Callable
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.capture.call import Call
from torch_modcache.capture.changes import Outcome
from torch_modcache.capture.guards import Guards
from torch_modcache.capture.snapshot import Snapshot
from torch_modcache.capture.structure import Flattened, Unread, builder
from torch_modcache.errors import CaptureError
from torch_modcache.runtime.program import Computed, Program
from torch_modcache.runtime.router import Itinerary, Router


class Binding:
    def __init__(
        self, router: Router, snapshot: Snapshot, constants: dict[str, torch.Tensor], call: Call, outcome: Outcome
    ) -> None:
        """`outcome` is that of the call in eager. Its classes and leaves are reused, so no plan has to store them."""
        plan = router.plan
        parts = Flattened(outcome, snapshot.seen, call.parts.containers)
        if parts.digest(set(map(int, plan.numbers))) != plan.result_digest:
            raise CaptureError("the traced result differs from eager's in its structure or in a Python value")
        if any(type(leaf) is Unread for leaf in parts.leaves):
            raise CaptureError("forward passes a tokenizer's encodings on")
        self.router = router
        # The objects in the result that outlive the call. Holding them in `leaves` keeps their ids theirs.
        self.shared = {id(leaf) for leaf in parts.leaves if id(leaf) in snapshot.seen}
        # In training, the plan is compared with the model just before its first use, and not at once.
        self.pending_check: Callable[[Binding, Call], None] | None = None
        self.reads = snapshot.reads
        self._state = snapshot.digest, snapshot.set_orders
        self._constants = [constants[name] for name in plan.constants]
        self.changes_arguments = bool(outcome[1])
        self.outline = parts.outline if self.changes_arguments else parts.outline[2][0]
        self.leaves, self._build = parts.leaves, builder(self.outline)
        # A digest cannot tell these from their likes.
        self._pinned = [item for item in (*snapshot.opaque, *parts.leaves, *parts.classes) if id(item) in snapshot.seen]
        self._pinned += snapshot.library_callables
        self.live: tuple[Guards, list[torch.Tensor]] | None = None
        self.attach(snapshot)

    def attach(self, snapshot: Snapshot) -> None:
        """Takes the model's present tensors if the rest of its state is as it was traced, and else lets go of all."""
        is_same_state = (snapshot.digest, snapshot.set_orders) == self._state
        if is_same_state and snapshot.identities().issuperset(map(id, self._pinned)):
            self.live = (
                snapshot.guards,
                [snapshot.tensors[path] for path in self.router.plan.weights] + self._constants,
            )
        else:
            self.live = None

    def compute(self, program: Program, itinerary: Itinerary, call: Call, state: list[torch.Tensor]) -> Computed:
        if call.autocast:  # its casts are in the graph already
            with internals.DisableAutocast():
                return program.compute(itinerary, call.tensors, state)
        return program.compute(itinerary, call.tensors, state)

    def outcome(self, program: Program, values: list[Any], containers: list[Any]) -> Outcome:
        """`containers` are those among the call's arguments."""
        leaves = self.leaves
        if program.numbers:
            leaves = [program.numbers.get(position, leaf) for position, leaf in enumerate(leaves)]
        built = self._build(program.finish(values), leaves, containers)
        return built if self.changes_arguments else (built, ())
