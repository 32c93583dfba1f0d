"""Chooses which layers stay wider than was asked, so that the error on a call fits a limit."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_modcache.checking.choice import Choice, Precisions
from torch_modcache.checking.distance import distance_between
from torch_modcache.checking.simulation import Simulation
from torch_modcache.passes.lowering import Site

_NEXT_WIDER = {"int4": "int8 weights", "int8": "int8 weights", "int8 weights": "bf16", "bf16": None}
_MOST_TRIES_TO_UNDO = 24


class _Step(NamedTuple):
    path: str
    precision: str | None
    worth: float


def widened(simulation: Simulation, start: Precisions, limit: float, most_cost: float = math.inf) -> Precisions | None:
    """None: that would cost more than `most_cost`."""

    def after(count: int) -> Precisions:
        return start | {step.path: step.precision for step in steps[:count]}

    def fits(count: int) -> bool:
        return simulation.distance(after(count)).error <= limit

    if simulation.distance(start).error <= limit:
        return start
    steps = _steps(simulation, start)
    most = bisect_left(range(len(steps) + 1), True, key=lambda n: cost_of(simulation.choice, after(n)) > most_cost) - 1
    if most < len(steps) and not (most > 0 and fits(most)):
        return None
    # The error does not fall with every step, so the search starts from few steps and not from the middle.
    too_few, enough = 0, min(1, most)
    while enough < most and not fits(enough):
        too_few, enough = enough, min(2 * enough, most)
    enough = bisect_left(range(enough), True, lo=min(too_few + 1, enough), key=fits)
    return _without_needless_steps(simulation, start, after(enough), limit)


def cost_of(choice: Choice, precisions: Precisions) -> int:
    """The operations of each layer, once for each step by which it has been widened."""
    return sum(
        operations * (_steps_left(choice.narrowest[path]) - _steps_left(precisions[path]))
        for path, operations in choice.operations.items()
    )


def widest_of(one: Precisions, other: Precisions) -> Precisions:
    return {path: min(one[path], other[path], key=_steps_left) for path in one}


def _steps_left(precision: str | None) -> int:
    return len(list(_and_wider(precision)))


def _steps(simulation: Simulation, start: Precisions) -> list[_Step]:
    """Those that gain most accuracy for their arithmetic come first. After the last, no layer is lowered."""
    errors: dict[Any, float] = defaultdict(float)

    def measure(site: Site, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        result: torch.Tensor = operator(*args, **kwargs)
        for precision in _and_wider(start[site.path]):
            rounded = simulation.layer(precision, site, operator, args, kwargs)
            errors[site.path, precision] += min(distance_between(rounded, result).error, 1e6) ** 2
        return result

    simulation.results(measure, {})
    found = []
    for path, site in simulation.choice.site_of.items():
        worth, work = math.inf, simulation.choice.operations[path] + site.weight.numel()
        for precision in _and_wider(start[path]):
            gain = errors[path, precision] - errors[path, wider := _NEXT_WIDER[precision]]
            rest = errors[path, precision] / 2  # a step that gains nothing still leads to the next
            worth = min(worth, max(gain, rest) / math.sqrt(work))
            found.append(_Step(path, wider, worth))
    return sorted(found, key=lambda step: -step.worth)


def _without_needless_steps(simulation: Simulation, start: Precisions, chosen: Precisions, limit: float) -> Precisions:
    """The ranking sees a layer's own error, and not how much of it reaches the result. So this tries to put layers
    back, in groups that it halves, with the largest first."""
    paths = sorted(
        (path for path in chosen if chosen[path] != start[path]),
        key=simulation.choice.operations.__getitem__,
        reverse=True,
    )
    groups = deque([paths])
    for _ in range(_MOST_TRIES_TO_UNDO):
        if not groups:
            break
        group = groups.popleft()
        narrower = chosen | {path: start[path] for path in group}
        if simulation.distance(narrower).error <= limit:
            chosen = narrower
        elif len(group) > 1:
            groups += group[: len(group) // 2], group[len(group) // 2 :]
    return chosen


def _and_wider(precision: str | None) -> Iterator[str]:
    while precision:
        yield precision
        precision = _NEXT_WIDER[precision]
