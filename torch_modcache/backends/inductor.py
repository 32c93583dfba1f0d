"""Native code from AOTInductor: `torch.compile`'s compiler, with a result that loads without it."""

import contextlib
import copy
import enum
import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from torch_modcache import internals
from torch_modcache.backends import host, native_build, torch_kernels, tuning
from torch_modcache.backends.checks import checked_module, raising_on_invalid
from torch_modcache.backends.cpu_kernels import CpuKernels, inductor_options
from torch_modcache.backends.freezing import freeze
from torch_modcache.backends.protocol import Code, Preparation
from torch_modcache.cache.compiled import Function
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.interpreter import call_operator
from torch_modcache.plan.symbols import SymbolicWorld, tracing_lock

OPTIONS = {
    # Otherwise reductions keep one slot for each thread of the compiling process, and more threads overflow them.
    "cpp.dynamic_threads": True,
    # Round half-precision values where eager does.
    "emulate_precision_casts": True,
    # It drops `+ 0` and `* 1`, after which a result can be a weight itself.
    "joint_graph_constant_folding": False,
}
# For a subgraph whose first code has differed from torch.
CAUTIOUS_OPTIONS = {"pattern_matcher": False, "layout_optimization": False, "cpp.enable_tiling_heuristics": False}
_AHEAD_OF_TIME_OPTIONS = {
    "compile_threads": 1,
    "aot_inductor.embed_kernel_binary": True,
    # The rest only saves time. native_build.py precompiles headers once that pays.
    "aot_inductor.precompile_headers": False,
    "aot_inductor.enable_line_tables": False,
    "cpp.vec_isa_ok": True,
}

_LIBRARY = "subgraph.so"

AVX2_FLAGS = ["x86_64", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "popcnt", "sse4_2"]


class Caution(enum.Enum):
    NONE = enum.auto()
    NO_REWRITES = enum.auto()  # no fused patterns, no freezing and none of our kernels
    TORCHS_KERNELS = enum.auto()  # and only the simplest operators are generated


class InductorBackend:
    name = "inductor"
    isolated = True
    stored = True
    concurrent = True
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
        return host.missing_compiler()

    def target(self, device: str) -> Mapping[str, str]:
        return host.native_target(device)

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        return self.compile_frozen(graph, device, examples, ())

    def compile_frozen(self, graph: Graph, device: str, examples: Mapping[str, int], frozen: Collection[int]) -> Code:
        kernels = CpuKernels(self._capability() if device == "cpu" and self._caution is Caution.NONE else "")
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with tracing_lock, contextlib.ExitStack() as stack:
                commands = []
                if device == "cpu":
                    commands = stack.enter_context(native_build.commands_recorded(folder, self._architecture))
                    stack.enter_context(tuning.sums_in_eagers_order(graph))
                world = SymbolicWorld(examples)
                preparation = self._generate(graph, world, frozen, kernels, folder / _LIBRARY)
                conditions = world.conditions()
            native_build.build(commands, kernels.panel_width)
            # Operators with no C entry point are listed beside the library, and called through the dispatcher.
            listed = [json.loads(path.read_text()) for path in folder.glob("*.json")]
            dispatched = next((listing for listing in listed if listing.get("nodes")), None)
            data = json.dumps(dispatched).encode() + b"\n" + (folder / _LIBRARY).read_bytes()
        return Code(data, conditions, preparation)

    def _capability(self) -> str:
        return torch.backends.cpu.get_cpu_capability()

    def _generate(
        self, graph: Graph, world: SymbolicWorld, frozen: Collection[int], kernels: CpuKernels, library: Path
    ) -> Preparation | None:
        required = {**self._required_options, **inductor_options(), "aot_inductor.output_path": str(library)}
        is_cautious = self._caution is not Caution.NONE
        frozen = () if is_cautious else frozen
        module, inputs = checked_module(graph, world, call_operator if frozen else kernels.call)
        preparation = None
        if frozen:
            module, inputs, preparation = freeze(module, inputs, frozen, world, kernels)
        options = {**OPTIONS, **_AHEAD_OF_TIME_OPTIONS, **tuning.options_for(module, bool(frozen))}
        options |= CAUTIOUS_OPTIONS if is_cautious else {}
        known = set(internals.inductor_options())  # they come and go between versions of torch
        options = {name: value for name, value in options.items() if name in known}
        kept = torch_kernels.known_to_differ(module)
        if self._caution is Caution.TORCHS_KERNELS:
            kept |= torch_kernels.all_but_the_simplest(module)
        with torch.no_grad(), world.any_convolution_kernel(), torch_kernels.left_to_torch(kept):
            internals.aot_compile(module, tuple(inputs), options=options | required)
        return preparation

    def load(self, data: bytes, graph: Graph, device: str) -> Function:
        dispatched, _, library = data.partition(b"\n")
        with _as_file(library, None if dispatched == b"null" else dispatched) as path:
            if device == "cpu":
                runner = internals.aoti.AOTIModelContainerRunnerCpu(path, 1)
            else:
                runner = internals.aoti.AOTIModelContainerRunnerCuda(path, 1, device)
        return raising_on_invalid(runner.run, graph)


class InductorAvx2Backend(InductorBackend):
    """For any x86-64 processor with AVX2, in place of this one."""

    name = "inductor-avx2"
    _required_options: ClassVar[dict[str, Any]] = {"cpp.simdlen": 256}
    _architecture = "x86-64-v3"

    def unavailable(self, device: str) -> str | None:
        if device != "cpu" or not set(AVX2_FLAGS) <= set(host.cpu_flags()):
            return "AVX2 code is built on, and for, an x86-64 processor that has it"
        return super().unavailable(device)

    def _capability(self) -> str:
        return "AVX2"


def _memory_file(data: bytes) -> str:
    # Never closed: dlopen knows a library by its path, and would take the next user of this number for it.
    descriptor = os.memfd_create("modcache")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
    return f"/proc/self/fd/{descriptor}"


@contextlib.contextmanager
def _as_file(library: bytes, dispatched: bytes | None) -> Iterator[str]:
    """A path to the very bytes that were verified, which also works where the cache is mounted noexec."""
    in_memory = hasattr(os, "memfd_create")
    if in_memory and dispatched is None:
        yield _memory_file(library)
        return
    # The runner looks for the list beside the library, so the two need names.
    with tempfile.TemporaryDirectory(prefix="modcache-load-") as folder:
        for name, data in ((_LIBRARY, library), ("subgraph.json", dispatched)):
            if data is not None and in_memory:
                Path(folder, name).symlink_to(_memory_file(data))
            elif data is not None:
                Path(folder, name).write_bytes(data)
        yield str(Path(folder, _LIBRARY))
