"""Compiling one subgraph, once, whichever process gets there first."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_modcache.backends.protocol import Backend
from torch_modcache.cache.compiled import code_name
from torch_modcache.cache.store import DiskStore, Entry
from torch_modcache.plan.graph import Graph

TIME_LIMIT_SECONDS = 900


class Built(NamedTuple):
    entry: Entry
    compiled_here: bool  # False: another process had just done it


@dataclass(frozen=True)
class Job:
    """All that a compiler is told: operators and shapes, and no tensor."""

    label: str
    parts: dict[str, str]
    graph: Graph
    device: str
    examples: dict[str, int]
    frozen: list[int]  # positions among the arguments

    @property
    def name(self) -> str:
        return code_name(self.parts)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "graph": self.graph.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Job":
        return cls(**{**data, "graph": Graph.from_json(data["graph"])})

    def run(self, backend: Backend, store: DiskStore | None) -> Built:
        if store is None:
            return Built(self._compile(backend), True)
        # Half the limit, so that after waiting in vain for a stopped process there is time left to compile.
        with store.lock(self.name, TIME_LIMIT_SECONDS / 2):
            if entry := store.get(self.name):
                return Built(entry, False)
            entry = self._compile(backend)
            store.put(self.name, entry)
        return Built(entry, True)

    def _compile(self, backend: Any) -> Entry:
        given = self.graph, self.device, self.examples
        code = backend.compile_frozen(*given, self.frozen) if self.frozen else backend.compile(*given)
        header = {"label": self.label, "parts": self.parts, "conditions": code.conditions}
        return Entry(header | ({"preparation": code.preparation.to_json()} if code.preparation else {}), code.data)
