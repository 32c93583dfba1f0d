"""Stops making plans for a kind of call that keeps needing new ones."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch_modcache.guards.call import Call
from torch_modcache.planning.bindings import Bindings, kind_of

_FIRST_PAUSE = 32
# In generation, sliding windows, masks and candidate tokens split the lengths into ranges, and each has a plan.
_MOST_PLANS_FOR_RANGES = 32


@dataclass
class _Tally:
    plans: int = 0
    passed_over: int = 0
    latest_cause: str = ""


class PlanLimit:
    def __init__(self, most_plans: int) -> None:
        self._most_plans = most_plans
        self._tallies: dict[Any, _Tally] = defaultdict(_Tally)

    def count(self, call: Call, cause: str) -> None:
        tally = self._tallies[kind_of(call)]
        tally.plans, tally.latest_cause = tally.plans + 1, cause

    def take_back(self, call: Call) -> None:
        self._tallies[kind_of(call)].plans -= 1

    def reason_to_pass_over(self, call: Call, known: Iterable[Bindings]) -> str | None:
        """What varied may settle, so there is another try after ever longer pauses."""
        tally = self._tallies[kind := kind_of(call)]
        excess = tally.plans - self._most_plans
        if excess >= 0 and call.modes.generating:
            for_ranges = sum(len(bindings.plans_for_ranges) for bindings in known if bindings.kind == kind)
            excess -= min(for_ranges, _MOST_PLANS_FOR_RANGES)
        if excess < 0:
            return None
        tally.passed_over += 1
        if tally.passed_over > _FIRST_PAUSE << excess:
            return None
        return f"{self._most_plans} calls of this kind have each needed another plan ({tally.latest_cause})"
