"""Hands a subgraph to `torch.compile`. It serves the devices that AOTInductor does not, and lives in memory only."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_modcache.backends import host
from torch_modcache.backends.checks import checked_module, raising_on_invalid
from torch_modcache.backends.inductor import OPTIONS
from torch_modcache.backends.protocol import Code
from torch_modcache.cache.compiled import Function
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.symbols import SymbolicWorld


class TorchCompileBackend:
    name = "compile"
    isolated = False
    stored = False

    def unavailable(self, device: str) -> str | None:
        return host.missing_compiler() if device == "cpu" else None

    def target(self, device: str) -> Mapping[str, str]:
        return {}

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        world = SymbolicWorld(examples)
        module, _ = checked_module(graph, world)
        # Torch compiles on the first call, so the code is only a name for the callable that will.
        _callables[graph.digest] = torch.compile(module, fullgraph=True, dynamic=bool(examples), options=dict(OPTIONS))
        return Code(graph.digest.encode(), world.conditions())

    def load(self, data: bytes, graph: Graph, device: str) -> Function:
        compiled = _callables.pop(data.decode())

        def run(arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            # Parameters and plain tensors would each get a compile of their own.
            return compiled(*[argument.detach() for argument in arguments])

        return raising_on_invalid(run, graph)


_callables: dict[str, Callable[..., Any]] = {}
