"""The other end that a miss can have: the call gets no plan, for a reason that names a line of the user's code."""

import contextlib
from dataclasses import dataclass
from typing import Self

from torch_modcache.cache.plans import Record, Refusal
from torch_modcache.errors import CaptureError, Disturbed, NeedsInterpreter, NeedsPython, failures_contained
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.locations import Location, location_of
from torch_modcache.planning.stages import Observed

_KINDS_OF_REFUSAL: dict[str, type[CaptureError]] = {
    kind.__name__: kind for kind in (NeedsInterpreter, NeedsPython, CaptureError)
}


@dataclass(frozen=True, eq=False, repr=False)
class Rejected:
    observed: Observed
    refusal: Refusal
    guards: Guards | None  # while they hold, there is no use in another try

    @classmethod
    def of(cls, observed: Observed, error: CaptureError) -> Self:
        """Raises Disturbed if the cause may be another thread."""
        guards = observed.guards
        # The trace's own writes have been undone, so these are another thread's.
        with contextlib.suppress(CaptureError), failures_contained("looking for changes"):
            if guards and not isinstance(error, NeedsInterpreter) and guards.changes():
                raise Disturbed from None
        return cls(observed, refusal_for(observed, error), guards)

    def __repr__(self) -> str:
        return f"Rejected({self.observed}, because {self.error})"

    @property
    def error(self) -> CaptureError:
        return error_of(self.observed, self.refusal)

    @property
    def may_use_dynamo(self) -> bool:
        """Torch's own attention modules give other values at padding once Dynamo has them."""
        return self.observed.seen.stream is not None or self.observed.call.modes.grad

    def record(self) -> Record | None:
        """With which a warm start can go straight to the model's parts."""
        observed, refusal = self.observed, self.refusal
        if not observed.guards:
            return None
        if may_pass(refusal):  # its text may quote a value of the user's
            refusal = refusal._replace(reason="its trace failed when the cache was filled")
        return Record.of_refusal(observed.parts, refusal, **observed.facts(observed.state))


def refusal_for(observed: Observed, error: CaptureError) -> Refusal:
    kind = next(name for name, kind in _KINDS_OF_REFUSAL.items() if isinstance(error, kind))
    return Refusal(kind, str(error), location_of(error, observed.model.forward, observed.seen.watcher))


def error_of(observed: Observed, refusal: Refusal) -> CaptureError:
    place = refusal.location and Location(*refusal.location).shown(observed.seen.watcher)
    return _KINDS_OF_REFUSAL[refusal.kind](f"{refusal.reason}, at {place}" if place else refusal.reason)


def may_pass(refusal: Refusal) -> bool:
    """Whether it is a failure, which can have a cause such as a lack of memory, and no property of the forward."""
    return refusal.kind == CaptureError.__name__
