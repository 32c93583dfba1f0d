"""How much of a call's arithmetic is compiled."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol


class Arithmetic(NamedTuple):
    """Counts of operations. Each takes in the one before it."""

    compiled: float = 0
    compilable: float = 0  # with what is still compiling
    total: float = 0
    is_known: bool = True  # False: a part of the call has not been counted

    @classmethod
    def of_all(cls, parts: Iterable["Arithmetic"]) -> "Arithmetic":
        parts = list(parts)
        return cls(
            sum(part.compiled for part in parts),
            sum(part.compilable for part in parts),
            sum(part.total for part in parts),
            all(part.is_known for part in parts),
        )

    @property
    def compiled_share(self) -> float | None:
        if not self.compiled:
            return 0.0
        return self.compiled / self.total if self.is_known else None


class Work(Protocol):
    """What a call has computed."""

    def arithmetic(self) -> Arithmetic:
        """With the code that there is now, which may be more than the call had."""


class UncountedWork:
    """An eager call of unknown size. If a plan is made for that call later, the plan knows."""

    plan: Work | None = None

    def arithmetic(self) -> Arithmetic:
        return self.plan.arithmetic() if self.plan else Arithmetic(is_known=False)
