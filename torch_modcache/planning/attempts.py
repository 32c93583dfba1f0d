"""Traces a call with ever fewer dynamic sizes, until a plan agrees with the model."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch_modcache.capture.dynamic import differing_everywhere
from torch_modcache.errors import CaptureError, NeedsInterpreter, failures_contained
from torch_modcache.plan.plan import Layouts
from torch_modcache.planning.rejection import Rejected, error_of, refusal_for
from torch_modcache.planning.stages import Observed, RouterFor, Verified, as_lists
from torch_modcache.reporting.journal import EventKind, Journal
from torch_modcache.reporting.torch_logs import tracer_logs_dropped


class Attempts(NamedTuple):
    observed: Observed
    # For each trace with dynamic sizes, the widest first: the calls whose differences from this one it covers.
    dynamic: list[list[Layouts]]
    sizes_may_vary: bool

    @classmethod
    def of(cls, observed: Observed, earlier: Sequence[Layouts], sizes_may_vary: bool) -> Self:
        """`earlier` has the sizes of other calls of the same kind, past or foreseen."""
        if not sizes_may_vary:
            return cls(observed, [], False)
        others = [layouts for layouts in earlier if as_lists(layouts) != observed.layouts]
        all_may_vary = observed.options.dynamic or observed.call.modes.generating
        widest = [[*others, differing_everywhere(observed.call.tensors)]] if all_may_vary else []
        return cls(observed, [*widest, *([others] if others else [])], True)

    def run(self, router_for: RouterFor, journal: Journal) -> Verified | Rejected:
        try:
            with failures_contained("making a plan"), tracer_logs_dropped(), journal.timing_a_trace():
                return self._first_that_works(router_for, journal)
        except CaptureError as error:
            return Rejected.of(self.observed, error)

    def _first_that_works(self, router_for: RouterFor, journal: Journal) -> Verified:
        observed, failure = self.observed, None
        for earlier in self.dynamic:
            journal.traces += 1
            try:
                return observed.trace(earlier, sizes_may_vary=True).verify(router_for)
            except NeedsInterpreter:
                raise
            except CaptureError as error:
                failure = error_of(observed, refusal_for(observed, error))
        journal.traces += 1
        verified = observed.trace([], sizes_may_vary=self.sizes_may_vary and not failure).verify(router_for)
        if failure:
            journal.note(EventKind.MISS, f"sizes stay fixed, because with dynamic ones {failure}")
        return verified
