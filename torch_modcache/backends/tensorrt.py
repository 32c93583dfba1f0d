"""Torch-TensorRT. An engine holds its weights, so it is built in the user's process and stored only encrypted."""

import contextlib
import importlib.metadata
import importlib.util
import json
import operator
import tempfile
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.backends.base import BaseBackend
from torch_modcache.backends.fx_module import traced_module
from torch_modcache.backends.protocol import Binder, Code
from torch_modcache.devices.device import tensors_of
from torch_modcache.operators.families import ATTENTIONS, aten_name
from torch_modcache.plan.graph import Function, Graph
from torch_modcache.process.patches import attribute_replaced
from torch_modcache.symbolic.symbols import SymbolicWorld, tracing_lock

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.bool)


class TensorRTBackend(BaseBackend):
    name = "tensorrt"
    stored = False

    def serves(self, device: str) -> bool:
        return device.startswith("cuda")

    def supports(self, node: fx.Node) -> bool:
        # TensorRT does not refuse an index out of range, so operators on integers stay with torch.
        if not all(tensor.dtype in _DTYPES for tensor in tensors_of(node)):
            return False
        if self.unavailable("cuda") or aten_name(node.target) in ATTENTIONS:
            return True
        from torch_tensorrt.dynamo.conversion._ConverterRegistry import DYNAMO_CONVERTERS
        from torch_tensorrt.dynamo.lowering import get_decompositions

        # By target, since a converter's own test wants a node that has been through its lowering.
        return node.target in DYNAMO_CONVERTERS or node.target in get_decompositions()

    def needs_fixed_sizes(self, device: str) -> bool:
        return True

    def unavailable(self, device: str) -> str | None:
        if not importlib.util.find_spec("torch_tensorrt"):
            return "Torch-TensorRT is not installed: install the extra [tensorrt]"
        if not torch.cuda.is_available():  # importing it fails without a driver
            return "CUDA is not available"
        return None

    def target(self, device: str) -> Mapping[str, str]:
        installed = importlib.metadata.distributions()
        versions = {one.name: one.version for one in installed if "tensorrt" in (one.name or "").lower()}
        return {**versions, "TF32": str(_allows_tf32())}

    def without_files(self) -> Self:
        return self

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        return Code(b"")  # nothing can be built before the weights are known

    def load(self, data: bytes, graph: Graph, device: str) -> Binder:
        return partial(_build_engine, graph, device)


class _WithWeights(torch.nn.Module):
    def __init__(self, body: fx.GraphModule, constants: Mapping[int, torch.Tensor], count: int) -> None:
        super().__init__()
        self.body, self.count = body, count
        for position, tensor in constants.items():
            self.register_buffer(f"constant{position}", tensor)

    def forward(self, *inputs: torch.Tensor) -> Any:
        remaining, constants = iter(inputs), dict(self.named_buffers(remove_duplicate=False))
        names = [f"constant{position}" for position in range(self.count)]
        return tuple(self.body(*[constants[name] if name in constants else next(remaining) for name in names]))


def _build_engine(
    graph: Graph, device: str, weights: Mapping[int, torch.Tensor], sizes: Mapping[str, int], saved: bytes | None
) -> Function:
    if saved:
        with _on(device):
            return _reload(saved, device)
    with _on(device), _compiling_flags_left_alone(), _libraries_left_on():
        return _build(graph, device, weights, sizes)


def _libraries_left_on() -> Any:
    """Export switches cuDNN off for the whole process, and in doing so fails on torch's new precision settings. Our
    graph has been traced already, so that would change nothing in it."""
    return attribute_replaced(internals.export_tracing, internals.LIBRARIES_SWITCHED_OFF, contextlib.nullcontext)


def _on(device: str) -> Any:
    """TensorRT works on the current GPU, which in a new thread is the first."""
    return torch.cuda.device(device) if device.startswith("cuda") else contextlib.nullcontext()


@contextlib.contextmanager
def _compiling_flags_left_alone() -> Iterator[None]:
    """Export sets them for the whole process, and models in other threads would then take other branches."""
    builder = threading.get_ident()

    class Guarded(types.ModuleType):
        def __setattr__(self, name: str, value: Any) -> None:
            if name not in internals.COMPILING_FLAGS or threading.get_ident() != builder:
                super().__setattr__(name, value)

    with attribute_replaced(torch.compiler, "__class__", Guarded):
        yield


def _reload(saved: bytes, device: str) -> Function:
    import torch_tensorrt

    head, _, engine_bytes = saved.partition(b"\n")
    wiring = json.loads(head)
    settings = torch_tensorrt.dynamo.CompilationSettings(
        device=torch_tensorrt.Device(gpu_id=torch.device(device).index)
    )
    module = torch_tensorrt.dynamo.runtime.TorchTensorRTModule(
        engine_bytes, wiring["inputs"], wiring["outputs"], settings=settings
    )
    return _Engine(module, wiring["fed"], wiring["order"], device)


def _allows_tf32() -> bool:
    """The older `get_float32_matmul_precision` raises once this setting has been used."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _build(graph: Graph, device: str, weights: Mapping[int, torch.Tensor], sizes: Mapping[str, int]) -> Function:
    import torch_tensorrt

    shift = bool(graph.symbols)  # with its sizes fixed, the graph takes no size carrier
    fixed = graph.with_sizes(sizes)
    constants = {position - shift: tensor.detach().to(device) for position, tensor in weights.items()}
    fed = [position for position in range(len(fixed.inputs)) if position not in constants]
    examples = tuple(fixed.inputs[position].zeros({}).contiguous() for position in fed)
    with torch.no_grad(), tracing_lock:
        frozen = _WithWeights(traced_module(fixed, SymbolicWorld({}))[0], constants, len(fixed.inputs))
        program = torch.export.export(frozen, examples)
    with torch.no_grad(), tempfile.TemporaryDirectory(prefix="modcache-tensorrt-") as folder:
        engine = torch_tensorrt.dynamo.compile(
            program,
            arg_inputs=examples,
            device=torch.device(device),
            # With the defaults, what it cannot convert quietly stays in torch.
            min_block_size=1,
            require_full_compilation=True,
            pass_through_build_failures=True,
            disable_tf32=not _allows_tf32(),
            attn_bias_is_causal=False,  # or it takes every mask for the causal one, and drops it
            cache_built_engines=False,
            reuse_cached_engines=False,
            timing_cache_path=str(Path(folder, "timings")),
        )

    return _Engine.of(engine, [position + shift for position in fed], device)


class _Engine:
    def __init__(self, module: Any, fed: list[int], order: list[int] | None, device: str) -> None:
        """`order` picks the graph's outputs from those of a bare engine. None: the module is more than an engine."""
        self._module, self._fed, self._order, self._device = module, fed, order, device

    @classmethod
    def of(cls, compiled: fx.GraphModule, fed: list[int], device: str) -> "_Engine":
        """Takes the bare engine out of what `compile` returned, if that is all it holds."""
        nodes = list(compiled.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        calls = [node for node in nodes if node.op.startswith("call") and node.target is not operator.getitem]
        outputs = nodes[-1].args[0]
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        if len(calls) == 1 and calls[0].op == "call_module" and all(node in inputs for node in calls[0].args):
            module = compiled.get_submodule(calls[0].target)
            if getattr(module, "serialized_engine", None) and not any(node in inputs for node in outputs):
                order = [0 if node is calls[0] else node.args[1] for node in outputs]
                return cls(module, [fed[inputs.index(node)] for node in calls[0].args], order, device)
        return cls(compiled, fed, None, device)

    def serialize(self) -> bytes | None:
        if self._order is None:
            return None
        names = {"inputs": self._module.input_binding_names, "outputs": self._module.output_binding_names}
        head = json.dumps({**names, "fed": self._fed, "order": self._order})
        return head.encode() + b"\n" + bytes(self._module.serialized_engine)

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        with _on(self._device):
            results = self._module(*[arguments[position].contiguous() for position in self._fed])
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        return results if self._order is None else [results[position] for position in self._order]
