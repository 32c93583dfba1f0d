"""The back end itself: Inductor's options, and the way from a graph to a library."""

import contextlib
import copy
import enum
import json
import os
import platform
import re
import sys
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from torch_modcache import internals
from torch_modcache.backends import host
from torch_modcache.backends.base import BaseBackend
from torch_modcache.backends.inductor import build, cuda_build, cuda_headers, loading, torch_kernels, tuning
from torch_modcache.backends.inductor.checks import checked_module, raising_on_invalid
from torch_modcache.backends.protocol import Code, Preparation
from torch_modcache.passes.freezing.freeze import freeze
from torch_modcache.passes.freezing.frozen_layers import with_widening_marked
from torch_modcache.plan.graph import Function, Graph
from torch_modcache.plan.interpreter import call_operator
from torch_modcache.symbolic.shapes import shapes_as_in_eager
from torch_modcache.symbolic.symbols import SymbolicWorld, tracing_lock

OPTIONS = {
    # Otherwise reductions keep one slot for each thread of the compiling process, and more threads overflow them.
    "cpp.dynamic_threads": True,
    # By default it is torch's count at that moment. At one, every thread would repeat the loops that are not shared.
    "cpp.threads": max(os.cpu_count() or 1, 2),
    # Round half-precision values where eager does.
    "emulate_precision_casts": True,
    # It drops `+ 0` and `* 1`, after which a result can be a weight itself.
    "joint_graph_constant_folding": False,
}
# For a subgraph whose first code has differed from torch.
CAUTIOUS_OPTIONS = {"pattern_matcher": False, "layout_optimization": False, "cpp.enable_tiling_heuristics": False}
_OUTPUT = "aot_inductor.output_path"
_AHEAD_OF_TIME_OPTIONS = {
    "compile_threads": 1,
    "aot_inductor.embed_kernel_binary": True,
    # The rest only saves time. build.py precompiles headers once that pays.
    "aot_inductor.precompile_headers": False,
    "aot_inductor.enable_line_tables": False,
    "cpp.vec_isa_ok": True,
}

# Raised when a release is found to have made wrong code, which packed models then no longer run.
# cpp/src/runner/runtimes.cpp has the same number.
REVISION_PART, REVISION = "revision of native code", "2"

AVX2_FLAGS = ["x86_64", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "popcnt", "sse4_2"]


class Caution(enum.Enum):
    NONE = enum.auto()
    NO_REWRITES = enum.auto()  # no fused patterns and no freezing
    TORCHS_KERNELS = enum.auto()  # and only the simplest operators are generated


class InductorBackend(BaseBackend):
    name = "inductor"
    isolated = True
    concurrent = True
    serves_equal_gpus = True
    _required_options: ClassVar[dict[str, Any]] = {}
    _architecture = "native"
    _caution = Caution.NONE

    def cautious_builds(self) -> list[Self]:
        builds = [copy.copy(self), copy.copy(self)]
        builds[0]._caution, builds[1]._caution = Caution.NO_REWRITES, Caution.TORCHS_KERNELS
        return builds

    def unavailable(self, device: str) -> str | None:
        if torch.device(device).type not in ("cpu", "cuda"):
            return f"AOTInductor is not used on {device}"
        if sys.platform == "win32":
            return "native code is not built on Windows"
        if cuda_build.is_for(device) and not cuda_headers.include_folders():
            return cuda_headers.MISSING
        return host.missing_compiler()

    def target(self, device: str) -> Mapping[str, str]:
        for_any_processor = {"CPU features": platform.machine()} if cuda_build.is_for(device) else {}
        return {**host.native_target(device), **for_any_processor, REVISION_PART: REVISION}

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        return self.compile_frozen(graph, device, examples, ())

    def compile_frozen(self, graph: Graph, device: str, examples: Mapping[str, int], frozen: Collection[int]) -> Code:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with tracing_lock, contextlib.ExitStack() as stack:
                commands, required = [], self._required_options
                if device == "cpu":
                    commands = stack.enter_context(build.commands_recorded(folder, self._architecture))
                elif cuda_build.is_for(device):
                    commands = stack.enter_context(build.commands_recorded(folder, cuda_build.plainest_architecture()))
                    required = cuda_build.WITHOUT_VECTORS
                    stack.enter_context(cuda_build.prepared_for_our_build(folder))
                stack.enter_context(tuning.sums_in_eagers_order(graph, device))
                world = SymbolicWorld(examples)
                preparation = self._generate(graph, world, frozen, {**required, _OUTPUT: str(folder / loading.LIBRARY)})
                conditions = world.conditions()
            notes = []
            if cuda_build.is_for(device):
                cuda_build.build(commands, uses_one_gpu=len(graph.gpus()) == 1)
            elif device == "cpu":
                notes = build.build(commands)
            # Operators with no C entry point are listed beside the library, and called through the dispatcher.
            listed = [json.loads(path.read_text()) for path in folder.glob("*.json")]
            dispatched = next((listing for listing in listed if listing.get("nodes")), None)
            data = json.dumps(dispatched).encode() + b"\n" + (folder / loading.LIBRARY).read_bytes()
        return Code(data, conditions, preparation, notes)

    def _generate(
        self, graph: Graph, world: SymbolicWorld, frozen: Collection[int], required: dict[str, Any]
    ) -> Preparation | None:
        is_cautious = self._caution is not Caution.NONE
        frozen = () if is_cautious else frozen
        marked = with_widening_marked(graph) if frozen else graph
        module, inputs = checked_module(marked, world, call_operator if frozen else tuning.call_in_one_layout)
        preparation = None
        if frozen:
            module, inputs, preparation = freeze(module, inputs, frozen, world, tuning.call_in_one_layout)
        options = {**OPTIONS, **_AHEAD_OF_TIME_OPTIONS, **tuning.options_for(module, bool(frozen))}
        options |= CAUTIOUS_OPTIONS if is_cautious else {}
        options |= {"deterministic": True} if graph.deterministic else {}
        known = set(internals.inductor_options())  # they come and go between versions of torch
        options = {name: value for name, value in options.items() if name in known}
        kept = torch_kernels.known_to_differ(module)
        if self._caution is Caution.TORCHS_KERNELS:
            kept |= torch_kernels.all_but_the_simplest(module)
        with (
            torch.no_grad(),
            world.any_convolution_kernel(),
            shapes_as_in_eager(),
            torch_kernels.left_to_torch(kept),
            tuning.small_loops_on_one_thread(),
        ):
            internals.aot_compile(module, tuple(inputs), options=options | required)
        return preparation

    def load(self, data: bytes, graph: Graph, device: str) -> Function:
        return raising_on_invalid(loading.load(_for_device(data, graph, device), device), graph)

    def load_in_memory(self, data: bytes, graph: Graph, device: str) -> Function:
        return raising_on_invalid(loading.load_from_memory(_for_device(data, graph, device), device), graph)


def _for_device(data: bytes, graph: Graph, device: str) -> bytes:
    """The operators that go through the dispatcher may name the GPU on which the code was built."""
    if len(graph.gpus()) != 1:
        return data
    listing, newline, library = data.partition(b"\n")
    index = str(torch.device(device).index).encode()
    return re.sub(rb'("type": "cuda", "index": )\d+', rb"\g<1>" + index, listing) + newline + library


class InductorAvx2Backend(InductorBackend):
    """For any x86-64 processor with AVX2, in place of this one."""

    name = "inductor-avx2"
    _required_options: ClassVar[dict[str, Any]] = {"cpp.simdlen": 256}
    _architecture = "x86-64-v3"

    def unavailable(self, device: str) -> str | None:
        if device != "cpu" or not set(AVX2_FLAGS) <= set(host.cpu_flags()):
            return "AVX2 code is built on, and for, an x86-64 processor that has it"
        return super().unavailable(device)

    def target(self, device: str) -> Mapping[str, str]:
        return {**super().target(device), "CPU features": "AVX2"}
