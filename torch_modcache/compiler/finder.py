"""Where the executor asks for code. Equal subgraphs on one device share theirs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torch_modcache.compiler.job import Built
from torch_modcache.compiler.request import CodeRequest
from torch_modcache.compiler.sources import CodeSources, Origin
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.devices import Device
from torch_modcache.digests import digest_json
from torch_modcache.plan.plan import Plan, Subgraph, hold
from torch_modcache.process.concurrency import Task

_MOST_SIZE_RANGES = 6


class _Identity(NamedTuple):
    graph: str
    device: str
    size_range: str
    frozen: tuple[int, ...]


class CodeFinder:
    def __init__(self, sources: CodeSources) -> None:
        self.sources = sources
        self._known: dict[_Identity, SubgraphCode] = {}

    def find(
        self, plan: Plan, subgraph: Subgraph, device: Device, sizes: Mapping[str, int], may_compile: bool = True
    ) -> SubgraphCode:
        """The code that serves these sizes, polled once.

        A compiler may assume things of the sizes, say that a sum is short. Sizes that break an assumption lead on to
        other code, which is compiled with them as its example.
        """
        request, own = self.request_for(plan, subgraph, device), subgraph.own_sizes(sizes)
        for _ in range(_MOST_SIZE_RANGES):
            identity = _Identity(subgraph.graph, device.name, request.size_range, request.frozen)
            if not (code := self._known.get(identity)):
                code = self._known.setdefault(identity, SubgraphCode(request, self.sources))
            code.poll(may_compile)
            broken = [condition for condition in code.conditions if not hold([condition], own)]
            if not broken:
                return code
            request = replace(request, examples=own, size_range=digest_json([request.size_range, broken]))
        assert code and code.key
        code.give_up(f"{code.key.backend.name} keeps making assumptions that the sizes break")
        return code

    def request_for(self, plan: Plan, subgraph: Subgraph, device: Device) -> CodeRequest:
        """For the sizes that the plan was traced with."""
        weights = plan.weights_of(subgraph) if self.sources.options.freeze else ()
        frozen = tuple(position + bool(subgraph.symbols) for position in weights)
        return CodeRequest(plan, subgraph, device, subgraph.own_sizes(plan.examples), "", frozen)

    def pending(self) -> list[Task[Built]]:
        """Collects the builds that have ended, and returns the rest."""
        building = [code for code in list(self._known.values()) if code.awaited]
        for code in building:
            code.poll(may_compile=True)
        return [task for code in building if (task := code.awaited)]

    def uncollected_compiles(self) -> int:
        return sum(bool(code.awaited) and code.origin is Origin.COMPILED for code in list(self._known.values()))
