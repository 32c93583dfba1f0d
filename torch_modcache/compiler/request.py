"""What code is wanted, and under which key a back end's code for that is kept."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch_modcache.backends import BaseBackend
from torch_modcache.cache.code import code_name, code_parts
from torch_modcache.checking.samples import Origins
from torch_modcache.checking.tolerance import tolerance_of
from torch_modcache.compiler.origins import origins_of
from torch_modcache.devices import Device
from torch_modcache.passes.retarget import retarget
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.plan import Plan, Subgraph


class CodeKey(NamedTuple):
    backend: BaseBackend
    parts: dict[str, str]
    name: str
    device: str = ""  # if the code serves several

    @property
    def in_memory(self) -> str:
        """Once loaded, code belongs to one device."""
        return self.name + self.device


@dataclass(frozen=True, eq=False)
class CodeRequest:
    plan: Plan
    subgraph: Subgraph
    device: Device
    examples: dict[str, int]  # under the graph's own names
    size_range: str  # "" at first; then a digest of the conditions that earlier code had and these sizes break
    frozen: tuple[int, ...]  # the positions of the arguments that are frozen weights

    @cached_property
    def graph(self) -> Graph:
        """As the device runs it."""
        return retarget(self.plan.graphs[self.subgraph.graph], self.subgraph.home, self.device.torch_device)

    @cached_property
    def tolerance(self) -> float:
        return tolerance_of([self.graph, self.plan.graphs[self.subgraph.graph]], [self.device])

    @cached_property
    def origins(self) -> Origins:
        return origins_of(self.plan, self.subgraph, self.device.torch_device)

    def frozen_for(self, backend: BaseBackend) -> list[int]:
        return list(self.frozen) if backend.freezes else []

    def key_for(self, backend: BaseBackend) -> CodeKey:
        facts = {**backend.target(self.device.target), "range of sizes": self.size_range}
        if frozen := self.frozen_for(backend):
            facts["frozen weights"] = str(frozen)
        if backend.serves_equal_gpus and self.device.target.startswith("cuda") and len(self.graph.gpus()) == 1:
            parts = code_parts(self.graph.digest_for_any_gpu(), backend.name, "cuda", facts)
            return CodeKey(backend, parts, code_name(parts), self.device.name)
        parts = code_parts(self.subgraph.graph, backend.name, self.device.name, facts)
        return CodeKey(backend, parts, code_name(parts))
