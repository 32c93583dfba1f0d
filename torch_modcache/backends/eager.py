"""Runs each operator on its eager kernel. It costs nothing to build, which suits tests and finding faults."""

from collections.abc import Mapping
from typing import Self

from torch_modcache.backends.protocol import Code
from torch_modcache.cache.compiled import Function
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.interpreter import Interpreter


class EagerBackend:
    name = "eager"
    isolated = False
    stored = True

    def unavailable(self, device: str) -> str | None:
        return None

    def target(self, device: str) -> Mapping[str, str]:
        return {}

    def without_files(self) -> Self:
        return self

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        return Code(b"")  # the graph is all there is to run

    def load(self, data: bytes, graph: Graph, device: str) -> Function:
        return Interpreter(graph)
