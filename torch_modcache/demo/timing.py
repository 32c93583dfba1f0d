"""Timing that holds up on a noisy machine."""

import time
from collections.abc import Callable, Mapping
from typing import Any


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def take_turns(functions: Mapping[str, Callable[[], Any]], budget: float, least: int = 5) -> dict[str, list[float]]:
    """Times the functions in turn for `budget` seconds, so that a slow spell of the machine hits them alike."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < least or time.perf_counter() < deadline:
        for name, function in functions.items():
            samples[name].append(seconds(function))
        rounds += 1
    return samples
