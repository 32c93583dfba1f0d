"""What is known of a piece of code. It is kept in the code's cache entry, so that a warm start checks nothing."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from torch_modcache.cache.disk import Entry


@dataclass(frozen=True)
class Verdict:
    # How each earlier build of this subgraph differed from torch. Each one makes the next build more cautious.
    faults: tuple[str, ...] = ()
    has_code: bool = True  # False: no more cautious build is left
    samples: int | None = None  # how many generated inputs it has agreed on. None: it has not been given any.
    lacks_trials: bool = False  # True: it was given fewer of them than generated machine code is
    agreed_in_a_call: bool = False  # on a user's own inputs and weights

    @classmethod
    def of(cls, entry: Entry) -> "Verdict":
        stored = entry.header.get("verdict", {})
        return cls(**{**stored, "faults": tuple(stored.get("faults", ()))})

    def knows_of(self, faults: Sequence[str]) -> bool:
        """Whether its code is more cautious than the builds that had these faults."""
        return len(self.faults) >= len(faults)

    def attached_to(self, entry: Entry) -> Entry:
        return entry._replace(header={**entry.header, "verdict": asdict(self)})
