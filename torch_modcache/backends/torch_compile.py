"""Hands a subgraph to `torch.compile`. It serves the devices that AOTInductor does not, and lives in memory only."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.backends import host
from torch_modcache.backends.base import BaseBackend
from torch_modcache.backends.inductor.backend import CAUTIOUS_OPTIONS, OPTIONS
from torch_modcache.backends.inductor.checks import checked_module, raising_on_invalid
from torch_modcache.backends.protocol import Code
from torch_modcache.plan.graph import Function, Graph
from torch_modcache.symbolic.symbols import SymbolicWorld


class TorchCompileBackend(BaseBackend):
    name = "compile"
    stored = False

    def __init__(self, options: Mapping[str, Any] = OPTIONS) -> None:
        self._options = options

    def cautious_builds(self) -> list["TorchCompileBackend"]:
        return [TorchCompileBackend({**OPTIONS, **CAUTIOUS_OPTIONS})]

    def unavailable(self, device: str) -> str | None:
        return host.missing_compiler() if device == "cpu" else None

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        world = SymbolicWorld(examples)
        module, _ = checked_module(graph, world)
        compiled = torch.compile(module, fullgraph=True, dynamic=bool(examples), options=dict(self._options))

        def run(arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            # Parameters and plain tensors would each get a compile of their own.
            return list(compiled(*[argument.detach() for argument in arguments]))

        with internals.DisableAutocast():
            run([spec.zeros(examples) for spec in graph.argument_specs()])  # torch compiles on the first call
        ticket = uuid.uuid4().bytes
        _unclaimed[ticket] = run
        return Code(ticket, world.conditions())

    def load(self, data: bytes, graph: Graph, device: str) -> Function:
        return raising_on_invalid(_unclaimed.pop(data), graph)


_unclaimed: dict[bytes, Function] = {}
