"""OpenVINO, for Intel's NPU and GPU and for any CPU.

The compiler process converts a graph to OpenVINO's own format with the weights still as inputs, and that is what is
cached. The weights become constants only in the user's process, in memory.
"""

import json
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.backends.base import BaseBackend
from torch_modcache.backends.fx_module import traced_module
from torch_modcache.backends.openvino_operators import call_as_torch_does
from torch_modcache.backends.protocol import Binder, Code
from torch_modcache.devices import find_device
from torch_modcache.devices.device import tensors_of
from torch_modcache.devices.openvino import PREFIX, core, import_openvino, not_installed, settings
from torch_modcache.devices.openvino_forks import inheritance
from torch_modcache.errors import CompileError
from torch_modcache.operators.families import ATTENTIONS, ON_SIZES, aten_name
from torch_modcache.plan.expressions import evaluate, example
from torch_modcache.plan.graph import Function, Graph
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.symbolic.symbols import SymbolicWorld

# OpenVINO computes float64 and int64 in 32 bits, and does not refuse an index out of range. So those stay with torch.
_DTYPES = (torch.float32, torch.float16, torch.bool)


class OpenVINOBackend(BaseBackend):
    name = "openvino"
    isolated = True

    def serves(self, device: str) -> bool:
        return device.startswith(PREFIX)

    def supports(self, node: fx.Node) -> bool:
        if not all(tensor.dtype in _DTYPES and example(tensor.numel()) for tensor in tensors_of(node)):
            return False
        is_rewritten = aten_name(node.target) in ATTENTIONS or node.target is internals.batch_norm_in_eval
        return bool(not_installed()) or is_rewritten or f"torch.ops.{node.target}" in _operators()

    def needs_fixed_sizes(self, device: str) -> bool:
        return device.startswith(f"{PREFIX}NPU")

    def unavailable(self, device: str) -> str | None:
        return not_installed()

    def target(self, device: str) -> Mapping[str, str]:
        return {"OpenVINO version": import_openvino().__version__}

    def without_files(self) -> "OpenVINOBackend":
        return _InMemory()

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        world = SymbolicWorld(examples)
        model, positions = _convert(graph, world)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.xml")
            import_openvino().save_model(model, path, compress_to_fp16=False)
            head = json.dumps({"positions": positions, "xml": path.read_text()})
            return Code(head.encode() + b"\n" + path.with_suffix(".bin").read_bytes(), world.conditions())

    def load(self, data: bytes, graph: Graph, device: str) -> Binder:
        return partial(self._bind, data, graph, device)

    def _read(self, data: bytes, graph: Graph) -> tuple[Any, list[int]]:
        head, _, literals = data.partition(b"\n")
        stored = json.loads(head)
        return core().read_model(stored["xml"].encode(), literals), stored["positions"]

    def _bind(
        self,
        data: bytes,
        graph: Graph,
        device: str,
        weights: Mapping[int, torch.Tensor],
        sizes: Mapping[str, int],
        saved: bytes | None,
    ) -> Function:
        with inheritance.building(device.removeprefix(PREFIX)):
            return self._build(data, graph, device, weights, sizes, saved)

    def _build(
        self,
        data: bytes,
        graph: Graph,
        device: str,
        weights: Mapping[int, torch.Tensor],
        sizes: Mapping[str, int],
        saved: bytes | None,
    ) -> Function:
        openvino, unit = import_openvino(), device.removeprefix(PREFIX)
        if saved:
            head, _, blob = saved.partition(b"\n")
            return _Engine(
                core().import_model(blob, unit, settings(unit)), json.loads(head), len(graph.outputs), device
            )
        model, positions = self._read(data, graph)
        fed = []
        for position, parameter in zip(positions, model.get_parameters(), strict=True):
            if position in weights:
                constant = openvino.op.Constant(_array(weights[position]), shared_memory=False)
                parameter.output(0).replace(constant.output(0))
                model.remove_parameter(parameter)
            else:
                fed.append(position)
        model.validate_nodes_and_infer_types()
        if self.needs_fixed_sizes(device) and graph.symbols:
            specs = graph.argument_specs()
            shapes = [[evaluate(size, sizes) for size in specs[position].shape] for position in fed]
            model.reshape({number: openvino.PartialShape(shape) for number, shape in enumerate(shapes)})
        if unit != "CPU":
            known = core().query_model(model, unit)
            if missing := {op.get_type_name() for op in model.get_ops() if op.get_friendly_name() not in known}:
                raise CompileError(f"{device} lacks {', '.join(sorted(missing))}")
        return _Engine(core().compile_model(model, unit, settings(unit)), fed, len(graph.outputs), device)


class OpenVINOOnCpuBackend(OpenVINOBackend):
    """The same runtime as a back end of the device `cpu`, where it competes with Inductor."""

    name = "openvino-cpu"

    def serves(self, device: str) -> bool:
        return device == "cpu"

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        module, _ = traced_module(graph, SymbolicWorld(examples))
        module.graph.eliminate_dead_code()  # such as batch norm's empty results, which OpenVINO would refuse
        for node in module.graph.nodes:
            if (name := aten_name(node.target)) and name not in ON_SIZES and not self.supports(node):
                raise CompileError(f"OpenVINO cannot compute {node.target} as torch does")
        return super().compile(graph, device, examples)

    def load(self, data: bytes, graph: Graph, device: str) -> Binder:
        return super().load(data, graph, f"{PREFIX}CPU")


class _InMemory(OpenVINOBackend):
    """Converts each time it binds, in this process, because OpenVINO can write its format only to a file."""

    isolated = stored = False

    def target(self, device: str) -> Mapping[str, str]:
        return {**super().target(device), "conversion": "in memory"}

    def compile(self, graph: Graph, device: str, examples: Mapping[str, int]) -> Code:
        world = SymbolicWorld(examples)
        traced_module(graph, world)
        return Code(json.dumps(dict(examples)).encode(), world.conditions())

    def _read(self, data: bytes, graph: Graph) -> tuple[Any, list[int]]:
        return _convert(graph, SymbolicWorld(json.loads(data)))


def _convert(graph: Graph, world: SymbolicWorld) -> tuple[Any, list[int]]:
    """Also returns where each of the model's inputs stands among the graph's, since unused ones are dropped."""
    openvino = import_openvino()
    from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

    module, _ = traced_module(graph, world, partial(Interpreter(graph), call=call_as_torch_does))
    decoder = TorchFXPythonDecoder(module)
    frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
    model = frontend.convert(frontend.load(decoder))
    names = [decoder.get_input_signature_name(number) for number in range(len(decoder.inputs()))]
    return model, [next(names.index(name) for name in one.get_names() if name in names) for one in model.inputs]


class _Engine:
    def __init__(self, compiled: Any, fed: list[int], output_count: int, device: str) -> None:
        self._compiled, self._fed, self._output_count = compiled, fed, output_count
        self._device = None if device == f"{PREFIX}CPU" else find_device(device)
        self._idle: list[Any] = []  # a request serves one call at a time
        self._unit = device.removeprefix(PREFIX)
        self._callers: list[int] = []  # the process of each call that is under way

    def is_lost(self) -> bool:
        """In a forked child. A call that the parent was making has left the engine locked."""
        return bool(inheritance.obstacle(self._unit)) or any(one != os.getpid() for one in list(self._callers))

    def serialize(self) -> bytes:
        return json.dumps(self._fed).encode() + b"\n" + bytes(self._compiled.export_model().getvalue())

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        self._callers.append(os.getpid())
        try:
            return self._run(arguments)
        finally:
            self._callers.pop()

    def _run(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        inputs = [_array(arguments[position]) for position in self._fed]
        if self._device is None:
            request.infer(inputs, share_outputs=True)
        else:
            request.start_async(inputs)
            try:
                self._device.await_work(lambda seconds: request.wait_for(max(1, int(seconds * 1000))))
            except BaseException:
                # Freeing a request waits for it, so a hung one is left to another thread.
                threading.Thread(target=request.wait, name="modcache openvino", daemon=True).start()
                raise
        outputs = [torch.from_numpy(request.get_output_tensor(n).data).clone() for n in range(self._output_count)]
        self._idle.append(request)
        return outputs


def _array(tensor: torch.Tensor) -> numpy.ndarray:
    return tensor.detach().cpu().contiguous().numpy()


@cache
def _operators() -> frozenset[str]:
    import_openvino()
    from openvino.frontend.pytorch.torchdynamo.op_support import OperatorSupport

    return frozenset(OperatorSupport({})._support_dict)
