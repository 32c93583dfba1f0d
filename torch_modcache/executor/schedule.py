"""How each subgraph of a plan runs now. A schedule stands until the epoch changes."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_modcache.compiler.sources import Origin
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.devices.health import Health
from torch_modcache.executor.chains import Link
from torch_modcache.executor.route import Route
from torch_modcache.executor.runnable import Runner
from torch_modcache.executor.stretches import Stretch
from torch_modcache.plan.graph import Function
from torch_modcache.reporting.subgraph import SubgraphReport

NO_EPOCH = -1


@dataclass(frozen=True, slots=True)
class ReadySubgraph:
    function: Function  # as its device runs it
    health: Health  # of that device
    route: Route
    code: SubgraphCode
    runner: Runner
    is_compiled: bool  # whether the runner is code or an engine
    is_compared: bool  # False: its next run will be compared with torch's kernels

    @property
    def failure(self) -> str | None:
        return self.route.rejection or self.code.failure

    def report(self, module: str) -> SubgraphReport:
        """`module` is the name of the module whose plan this is, within the wrapped model."""
        route, key, found = self.route, self.code.key, self.code.found
        origin = Origin.EAGER if route.rejection else self.code.origin
        if origin is not Origin.EAGER and key and key.backend.embeds_weights and not self.is_compiled:
            origin = Origin.PENDING  # its engine
        is_prepared = bool(found and found.code.preparation and found.code.preparation.reads)
        keeps_copies = self.runner is Runner.ENGINE or is_prepared or (route.is_away and route.keeps_weights)
        return row_of(module, route, self.code, origin, copies_weights=bool(route.weights) and keeps_copies)


def row_of(module: str, route: Route, code: SubgraphCode, origin: Origin, copies_weights: bool) -> SubgraphReport:
    key, program = code.key, code.program
    timing = route.timing() if program else None
    return SubgraphReport(
        name=f"{module}.{route.subgraph.name}".removesuffix(".forward") if module else route.subgraph.name,
        device=route.device.name,
        is_emulated=route.device.is_emulated,
        preferred_device=route.subgraph.devices[0],
        backend=key.backend.name if key and origin is not Origin.EAGER else "eager",
        key=key.name if key else route.subgraph.graph,
        origin=origin.value,
        operators=len(code.request.graph.nodes),
        copies_weights=copies_weights,
        seconds=timing.seconds if timing else route.seconds,
        seconds_in_torch=timing.seconds_in_torch if timing else None,
        torch_operators=code.torch_operators,
        program=program.text if program and origin is not Origin.PACKED else None,
    )


class BuildFailure(NamedTuple):
    subgraph: str
    reason: str


class Schedule(NamedTuple):
    subgraphs: list[ReadySubgraph]
    epoch: int  # for which it is right; NO_EPOCH while something is awaited
    awaited: list[Future[Any]]
    moves_tensors: bool  # whether any tensor has to change device
    failures: list[BuildFailure]
    is_useful: bool  # False: the plain model is the better way to answer
    stretches: Mapping[int, Stretch]  # by the position of the first subgraph
    chains: Mapping[int, list[Link]]  # likewise

    @property
    def is_compared(self) -> bool:
        return all(one.is_compared for one in self.subgraphs)


UNSETTLED = Schedule([], NO_EPOCH, [], False, [], False, {}, {})
