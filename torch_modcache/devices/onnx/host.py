"""The process that holds one of ONNX Runtime's plug-ins, and the messages that pass to and from it.

It is run by its path, and imports neither torch nor this package, so it starts in a fraction of a second.
"""

import contextlib
import ctypes
import importlib.metadata
import json
import os
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

_LENGTH = struct.Struct("=Q")
_PR_SET_DUMPABLE = 4
_FATAL = 4  # a level of ONNX Runtime's log
_IR_VERSION = 10


class Message(NamedTuple):
    words: dict[str, Any]
    arrays: Sequence[numpy.ndarray] = ()


def send(connection: socket.socket, message: Message) -> None:
    head = json.dumps([message.words, [(array.dtype.name, array.shape) for array in message.arrays]]).encode()
    connection.sendall(_LENGTH.pack(len(head)) + head)
    for array in message.arrays:
        connection.sendall(array.reshape(-1).view(numpy.uint8).data)


def receive(connection: socket.socket) -> Message:
    (length,) = _LENGTH.unpack(_filled(connection, numpy.empty(_LENGTH.size, numpy.uint8)).tobytes())
    words, layouts = json.loads(_filled(connection, numpy.empty(length, numpy.uint8)).tobytes())
    return Message(words, [_filled(connection, numpy.empty(shape, dtype)) for dtype, shape in layouts])


def _filled(connection: socket.socket, array: numpy.ndarray) -> numpy.ndarray:
    rest = array.reshape(-1).view(numpy.uint8).data
    while len(rest):
        if not (count := connection.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return array


class Host:
    """Each public method answers the request of that name."""

    def __init__(self) -> None:
        self.held: dict[int, Any] = {}  # sessions, and tensors that stay on the device, by the parent's numbers

    def open(self, _: Any, package: str, hardware: str, options: dict[str, str]) -> Message:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(_FATAL)
        plugin: Any = importlib.import_module(package)
        onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
        devices = [one for one in onnxruntime.get_ep_devices() if one.ep_name == plugin.get_ep_name()]
        devices = [one for one in devices if hardware in ("", one.device.type.name)]
        if not devices:
            raise LookupError(f"ONNX Runtime finds no {hardware or 'device'} for its plug-in")
        self._runtime, self._device, self._is_gpu = onnxruntime, devices[0], not hasattr(plugin, "get_qnn_htp_path")
        self._options = options if self._is_gpu else {**options, "backend_path": plugin.get_qnn_htp_path()}
        chip = self._device.device
        name = chip.metadata.get("Description") or f"{chip.vendor} {chip.device_id:#x}"
        return Message(
            {
                "chip": name.strip(),
                "versions": f"{package} {importlib.metadata.version(package)}, ONNX Runtime {onnxruntime.__version__}",
            }
        )

    def compile(self, arrays: Sequence[numpy.ndarray], model: dict[str, Any]) -> Message:
        """To a model that holds the NPU's own code."""
        runtime = self._runtime
        compiler = runtime.ModelCompiler(
            self._session_options(),
            _serialized(model, arrays),
            embed_compiled_data_into_model=True,
            flags=runtime.OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED,
            graph_optimization_level=runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
        )
        return Message({}, [numpy.frombuffer(compiler.compile_to_bytes(), numpy.uint8)])

    def load(self, arrays: Sequence[numpy.ndarray], number: int, model: dict[str, Any] | None) -> Message:
        """With no `model`, the one array is what `compile` has made."""
        data = _serialized(model, arrays) if model else arrays[0].tobytes()
        self.held[number] = self._runtime.InferenceSession(data, self._session_options(), enable_fallback=False), data
        return Message({})

    def serialize(self, _: Any, number: int) -> Message:
        return Message({}, [numpy.frombuffer(self.held[number][1], numpy.uint8)])

    def run(
        self,
        arrays: Sequence[numpy.ndarray],
        number: int,
        sent: list[str],
        held: dict[str, int],
        wanted: list[str],
        kept: dict[str, int],
    ) -> Message:
        """The arrays are the inputs that are `sent`. It returns the outputs `wanted`, and holds those `kept`."""
        session = self.held[number][0]
        binding, names = session.io_binding(), {one.name for one in session.get_inputs()}  # it may need fewer
        for name, array in zip(sent, arrays, strict=True):
            if name in names:
                binding.bind_cpu_input(name, array)
        for name in names.intersection(held):
            binding.bind_ortvalue_input(name, self.held[held[name]])
        for name in wanted:
            binding.bind_output(name, "cpu")
        for name in kept:
            binding.bind_output(name, "webgpu" if self._is_gpu else "cpu")
        session.run_with_iobinding(binding)
        outputs = binding.get_outputs()
        self.held.update(zip(kept.values(), outputs[len(wanted) :], strict=True))
        places = [output.device_name() for output in outputs[len(wanted) :]]
        return Message({"places": places}, [output.numpy() for output in outputs[: len(wanted)]])

    def _session_options(self) -> Any:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = 1  # or its idle threads would spin beside torch's
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices([self._device], self._options)
        return options


def _serialized(model: dict[str, Any], constants: Sequence[numpy.ndarray]) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    def described(name: str) -> Any:
        kind = TensorProto.INT64 if name in model["integers"] else TensorProto.FLOAT
        return helper.make_tensor_value_info(name, kind, model["shapes"][name])

    inner = {output for _, _, output, _ in model["nodes"] if output in model["shapes"]} - set(model["outputs"])
    graph = helper.make_graph(
        [
            helper.make_node(kind, inputs, [output], output, **settings)
            for kind, inputs, output, settings in model["nodes"]
        ],
        "subgraph",
        list(map(described, model["inputs"])),
        list(map(described, model["outputs"])),
        list(map(numpy_helper.from_array, constants, model["constants"])),
        value_info=list(map(described, sorted(inner))),
    )
    opsets = [helper.make_opsetid("", model["opset"])]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString())


def _keep_weights_in() -> None:
    """No core dump, and no debugger of the same user, as in a sealed server."""
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4)


def _end_with_the_program() -> None:
    """Also while a driver hangs."""
    sys.stdin.buffer.read()
    os._exit(0)


def main(descriptor: int, path: list[str]) -> None:
    sys.path[:] = path
    _keep_weights_in()
    threading.Thread(target=_end_with_the_program, daemon=True).start()
    host, connection = Host(), socket.socket(fileno=descriptor)
    connection.setblocking(True)
    with contextlib.suppress(EOFError, OSError):
        while True:
            words, arrays = receive(connection)
            for number in words.pop("forget"):
                host.held.pop(number, None)
            try:
                reply = getattr(host, words.pop("do"))(arrays, **words)
            except Exception as error:  # the cause comes after a long account of where it was noticed
                reply = Message({"error": str(error).rpartition(" was false. ")[2] or type(error).__name__})
            send(connection, reply)
            del words, arrays, reply
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
