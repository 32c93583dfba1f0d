"""Neighbouring engines on one device, between which tensors stay there."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch_modcache.executor.engines import EngineFunction
from torch_modcache.executor.route import Route
from torch_modcache.plan.graph import Function
from torch_modcache.plan.plan import Plan


class Link(NamedTuple):
    route: Route
    function: EngineFunction
    kept: list[int]  # the positions of the results that only later links read


def chains_of(plan: Plan, routes: Sequence[Route], functions: Sequence[Function]) -> dict[int, list[Link]]:
    """By the position of the first subgraph."""

    def device_at(position: int) -> Any:
        function = functions[position]
        return (
            routes[position].device
            if isinstance(function, EngineFunction) and function.takes_held is not None
            else None
        )

    chains = {}
    for device, run in groupby(range(len(routes)), device_at):
        if device and len(positions := list(run)) > 1:
            engines: Any = {position: functions[position] for position in positions}
            leaving = _read_elsewhere(plan, engines)
            chains[positions[0]] = [
                Link(
                    routes[n], engine, [at for at, value in enumerate(plan.subgraphs[n].writes) if value not in leaving]
                )
                for n, engine in engines.items()
            ]
    return chains


def _read_elsewhere(plan: Plan, engines: dict[int, EngineFunction]) -> set[int]:
    values = set(plan.results)
    for position, subgraph in enumerate(plan.subgraphs):
        on_device = engines[position].takes_held or () if position in engines else ()
        first = bool(subgraph.symbols)
        values.update(value for at, value in enumerate(subgraph.reads, first) if at not in on_device)
    return values
