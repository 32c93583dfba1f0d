"""Which plans a wrapper has been running. `wait`, `warmup` and `report` are about these."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torch_modcache.executor.router import Router
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.precision.monitor import PrecisionMonitor


class WeightHolder(Protocol):
    """A binding, or a plan of a packed model."""

    router: Router
    precision: PrecisionMonitor | None

    @property
    def state(self) -> Sequence[torch.Tensor] | None:
        """The plan's weights and constants. None: the model has changed, and the plan no longer holds."""

    @property
    def pending_check(self) -> Callable[..., Any] | None: ...


class Use(NamedTuple):
    holder: WeightHolder
    sized: SizedPlan

    def has_checks_left(self) -> bool:
        """Whether the next call would be compared with torch, in part or whole."""
        schedule = self.sized.schedule
        if self.holder.state is None or not schedule.is_useful:
            return False
        forward = schedule.subgraphs[: len(self.sized.plan.forward_subgraphs)]
        is_unchecked = bool(self.holder.pending_check) or self.sized.router.awaits_measurement
        return is_unchecked or not all(one.is_compared for one in forward)


class Uses:
    def __init__(self) -> None:
        # By the name of the module served. There is one, unless hooks or graph breaks divide the model.
        self.in_last_call: dict[str, Use] = {}
        self.last_prepared: dict[Router, Use] = {}
        self.methods_under_way = 0  # such as `generate`, in which several modules take turns
        self._is_outdated = False

    def mark(self, label: str, use: Use) -> None:
        if (label or self.methods_under_way) and not self._is_outdated:
            self.in_last_call[label] = use
        else:
            self.in_last_call, self._is_outdated = {label: use}, False

    def start_divided_call(self) -> None:
        if not self.methods_under_way:
            self.in_last_call = {}

    def start_method(self) -> None:
        """A method that computes nothing leaves the report as it is."""
        self._is_outdated |= not self.methods_under_way
        self.methods_under_way += 1

    def end_method(self) -> None:
        self.methods_under_way -= 1
        self._is_outdated &= bool(self.methods_under_way)

    def forget(self) -> None:
        self.in_last_call, self.last_prepared = {}, {}

    def all(self) -> list[Use]:
        return [*self.last_prepared.values(), *self.in_last_call.values()]
