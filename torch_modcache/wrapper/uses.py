"""Which plans a wrapper has been running. `wait`, `warmup` and `report` are about these."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from torch_modcache.executor.router import Router
from torch_modcache.executor.sized_plan import SizedPlan


class WeightHolder(Protocol):
    """A binding, or a plan of a packed model."""

    @property
    def state(self) -> list[torch.Tensor] | None:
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
        return bool(self.holder.pending_check) or not all(one.is_compared for one in forward)


class Uses:
    def __init__(self) -> None:
        # By the name of the module served. There is one, unless hooks or graph breaks divide the model.
        self.in_last_call: dict[str, Use] = {}
        self.last_prepared: dict[Router, Use] = {}
        self.generating = 0  # calls of `generate` under way, in which several modules take turns

    def mark(self, label: str, use: Use) -> None:
        if label or self.generating:
            self.in_last_call[label] = use
        else:
            self.in_last_call = {"": use}

    def start_divided_call(self) -> None:
        if not self.generating:
            self.in_last_call = {}

    def all(self) -> list[Use]:
        return [*self.last_prepared.values(), *self.in_last_call.values()]
