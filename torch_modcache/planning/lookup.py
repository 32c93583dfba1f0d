"""Looks for an observed call's plan in the cache."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch_modcache.cache.plans import Record
from torch_modcache.digests import changed_parts
from torch_modcache.errors import CaptureError, failures_contained
from torch_modcache.guards.reads import Reads
from torch_modcache.guards.snapshot import Snapshot
from torch_modcache.plan.plan import Layouts
from torch_modcache.planning.misses import Miss
from torch_modcache.planning.rejection import Rejected, may_pass
from torch_modcache.planning.stages import Bound, Observed, Traced, Verified
from torch_modcache.session.session import Session


class NotFound(NamedTuple):
    """What the cache does know of the model in this state."""

    other_layouts: list[Layouts]  # of its plans that do not cover the call
    sizes_may_vary: bool


class Lookup:
    """Records that read the same state share one walk of the model."""

    def __init__(self, observed: Observed, session: Session) -> None:
        self.observed, self._session = observed, session
        self._snapshots: dict[str, Snapshot] = {}

    @failures_contained("making a plan")
    def find(self) -> Bound | Rejected | NotFound:
        options = self.observed.options
        self.observed.call.require_undisturbed()
        rejected, other_layouts, sizes_may_vary = None, [], True
        for record in self._candidates():
            snapshot = self._snapshot_for(record)
            if snapshot.digest != record["state"]:
                continue
            if refusal := record.refusal:
                if options.cached_only or not may_pass(refusal):
                    rejected = Rejected(self.observed, refusal, snapshot.guards)
                continue
            sizes_may_vary &= record["sizes may vary"]
            is_too_fixed = options.dynamic and not (record["dynamic"] or options.cached_only)
            if not is_too_fixed and (bound := self._reuse(record, snapshot)):
                return replace(bound, sizes_may_vary=sizes_may_vary)
            other_layouts.append(record["layouts"])
        return rejected or NotFound(other_layouts, sizes_may_vary)

    @failures_contained("making a plan")
    def explain_miss(self) -> str:
        observed = self.observed
        miss = Miss(observed.parts, observed.layouts, observed.arguments, self._snapshot_for, self._has_same_operators)
        return miss.explained(self._session.plans.of_same_class(observed.parts))

    def _candidates(self) -> Iterator[Record]:
        parts, plans = self.observed.parts, self._session.plans
        yield from plans.matching(parts)
        if self.observed.options.cached_only:
            # Eager may skip an operator for some values, as transformers does for a mask of ones. No trace can tell
            # whether the plan is the same, so it is compared with eager.
            yield from (
                one for one in plans.of_same_class(parts) if changed_parts(one["parts"], parts) == ["operators"]
            )

    def _reuse(self, record: Record, snapshot: Snapshot) -> Bound | None:
        observed, plan, stream = self.observed, record.plan, self.observed.seen.stream
        constants = stream.constants() if stream and plan.constants else {}
        is_same_call = record["layouts"] == observed.layouts and record["parts"] == observed.parts
        if is_same_call and not self._has_same_operators(record, snapshot):
            return None
        if plan.sizes_for(observed.call.layouts) is None or not constants.keys() >= set(plan.constants):
            return None
        traced = Traced(observed, record, plan, snapshot, constants)
        try:
            # At other sizes the operators' constants are others too, so the stream cannot vouch for them.
            if is_same_call and stream and record.is_verified:
                return Verified(traced, observed.result_form(snapshot)).bind(self._session)
            return traced.verify(self._session.router_for).bind(self._session)
        except CaptureError:
            return None

    def _snapshot_for(self, record: Record) -> Snapshot:
        reads = Reads(**record["reads"])
        if reads.digest not in self._snapshots:
            self._snapshots[reads.digest] = Snapshot(self.observed.model, self.observed.call.objects(), reads)
        return self._snapshots[reads.digest]

    def _has_same_operators(self, record: Record, snapshot: Snapshot) -> bool:
        return bool((record["numbers"], record["wiring"]) == self.observed.operators(snapshot))
