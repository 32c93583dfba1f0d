"""Lowers a graph to a program, which the prebuilt library runs. It needs no compiler, and writes no file."""

import copy
from collections.abc import Collection, Mapping
from typing import Self

from torch_modcache.backends.base import BaseBackend
from torch_modcache.backends.protocol import Code
from torch_modcache.native import packing  # noqa: F401 - preparations name its operators
from torch_modcache.native.library import why_missing
from torch_modcache.native.program import VERSION, Program
from torch_modcache.native.running import ProgramFunction
from torch_modcache.plan.graph import Function, Graph


class NativeBackend(BaseBackend):
    name = "native"
    generates_machine_code = False
    loads_when_unavailable = False
    _is_plain = False

    def cautious_builds(self) -> list[Self]:
        plain = copy.copy(self)
        plain._is_plain = True
        return [plain]

    def without_files(self) -> Self:
        return self

    def serves(self, device: str) -> bool:
        return device == "cpu"

    def unavailable(self, device: str) -> str | None:
        return why_missing() if self.serves(device) else f"the native runtime does not run on {device}"

    def target(self, device: str) -> Mapping[str, str]:
        return {"program version": str(VERSION)}

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        return self.compile_frozen(graph, device, examples, ())

    def compile_frozen(self, graph: Graph, device: str, examples: Mapping[str, int], frozen: Collection[int]) -> Code:
        from torch_modcache.native.lowering.lower import lower  # a warm start needs none of it

        program, preparation = lower(graph, examples, frozen, plainly=self._is_plain)
        return Code(program.encode(), preparation=preparation)

    def load(self, data: bytes, graph: Graph, device: str) -> Function:
        return ProgramFunction(Program.decode(data), graph.empty_carrier)
