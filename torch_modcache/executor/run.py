"""The values of one pass through a plan, and their copies on other devices."""

from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.devices import find_device
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.in_place import InPlaceWrites
from torch_modcache.executor.runnable import Runner
from torch_modcache.executor.schedule import ReadySubgraph, Schedule
from torch_modcache.executor.transfers import transfer
from torch_modcache.native.growing_cache import CachesOfACall


class Run:
    __slots__ = (
        "caches",
        "copies",
        "failures",
        "in_place",
        "is_profiled",
        "ran_code",
        "rows_left_in",
        "schedule",
        "state",
        "values",
    )

    def __init__(self, schedule: Schedule | None, values: Any, state: list[torch.Tensor]) -> None:
        """With no `schedule`, it runs on eager kernels where the plain model does, and their errors pass through.

        `values` holds tensors by their number in the plan, as a list or a dict. `state` is the weights and constants.
        """
        self.schedule, self.values, self.state = schedule, values, state
        self.copies: dict[int, dict[torch.device, torch.Tensor]] = {}
        self.failures = 0
        self.in_place: InPlaceWrites | None = None  # None: partial writes make copies too
        self.ran_code = False
        self.caches: GrowingCaches | None = None  # if a stretch may read them itself, and leave its new rows there
        self.rows_left_in: CachesOfACall | None = None  # once one has
        self.is_profiled: bool = internals.is_profiling()

    def arguments_for(self, ready: ReadySubgraph) -> list[torch.Tensor]:
        """What the subgraph reads, each tensor where its device needs it."""
        route, is_engine, arguments = ready.route, ready.runner is Runner.ENGINE, []
        for position, (value, place) in enumerate(zip(route.subgraph.reads, route.places, strict=True)):
            tensor = self.values[value]
            if tensor.device != place:
                if position not in route.weights or not (is_engine or route.keeps_weights):
                    tensor = self.on_device(value, place)
                elif not is_engine:  # an engine only looks at its weights, to see that they have not changed
                    tensor = route.weight_copies.current(position, tensor, place)
            arguments.append(tensor)
        return arguments

    def on_device(self, value: int, device: torch.device) -> torch.Tensor:
        tensor: torch.Tensor = self.values[value]
        if tensor.device == device:
            return tensor
        made = self.copies.setdefault(value, {})
        if device not in made:
            made[device] = transfer(tensor, device)
        return made[device]

    def has_lost_values(self, first: int) -> bool:
        """Whether a failed device holds any value from this number on."""
        away = (tensor for tensor in self.values[first:] if tensor is not None and not tensor.is_cpu)
        return any(find_device(tensor.device).health.fault for tensor in away)
