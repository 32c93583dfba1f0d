"""Runs each operator on its eager kernel. It costs nothing to build, which suits tests and finding faults."""

from collections.abc import Mapping
from typing import Self

from torch_modcache.backends.base import BaseBackend
from torch_modcache.backends.protocol import Code
from torch_modcache.plan.graph import Function, Graph
from torch_modcache.plan.interpreter import Interpreter


class EagerBackend(BaseBackend):
    name = "eager"

    def without_files(self) -> Self:
        return self

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        return Code(b"")  # the graph is all there is to run

    def load(self, data: bytes, graph: Graph, device: str) -> Function:
        return Interpreter(graph)
