"""A device behind one of ONNX Runtime's plug-ins."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy
from torch import fx

from torch_modcache.devices.device import Device
from torch_modcache.devices.onnx.process import Held, PluginError, PluginProcess, ProcessEnded
from torch_modcache.devices.onnx.stacks import STACKS, Missing
from torch_modcache.errors import summarize
from torch_modcache.process.concurrency import new_lock
from torch_modcache.to_onnx.model import OPSET

SECONDS_TO_START = 60.0
SECONDS_TO_BUILD = 900.0
_SECONDS_OF_AN_IDLE_COMPILER = 10.0
_DOUBLER = {
    "nodes": [("Add", ["x", "x"], "y", {})],
    "inputs": ["x"],
    "outputs": ["y"],
    "shapes": {"x": [8], "y": [8]},
    "constants": [],
    "integers": [],
    "opset": OPSET,
}


class OnnxDevice(Device):
    backends = ("onnxruntime",)
    runs_torch = False
    probe_seconds = SECONDS_TO_START  # a probe may have to start its process

    def __init__(self, name: str) -> None:
        self.name, self.stack = name, STACKS[name]
        self.is_emulated = not self.stack.hardware
        self._description = ""
        self._lock, self._compiler_lock = new_lock(), new_lock()
        self._process: PluginProcess | None = None
        self._doubler: Held | None = None
        self._compiler: PluginProcess | None = None
        self._compiles = 0

    @property
    def computes_in_half_precision(self) -> bool:
        return self.stack.dialect.is_half

    def absence(self) -> str | None:
        if reason := self.stack.not_installed():
            return reason
        try:
            self.process()
        except Missing as missing:
            return str(missing)
        except (PluginError, ProcessEnded, OSError) as error:
            advice = " (lavapipe must be recent)" * (self.name == "webgpu:software")
            return f"its driver does not start{advice}: {summarize(error)}"
        return None

    def description(self) -> str:
        return self._description

    def supports(self, node: fx.Node) -> bool:
        from torch_modcache.to_onnx.translate import supports  # a warm start needs none of it

        return supports(self.stack.dialect, node)

    def probe(self, needed_bytes: int) -> None:
        """A request that is under way has a time limit of its own."""
        process = self.process()
        if process.is_busy or not (doubler := self._doubler):
            return
        try:
            ones = [numpy.ones(8, numpy.float32)]
            reply = process.ask(
                "run", SECONDS_TO_START, ones, number=doubler.number, sent=["x"], held={}, wanted=["y"], kept={}
            )
            if not numpy.allclose(reply.arrays[0], 2, rtol=1e-2):
                raise PluginError("it computes wrong results")
        except PluginError:
            process.close()  # a lost device comes back only to a new process
            raise

    def process(self) -> PluginProcess:
        """The one that runs the engines. If the last has ended, this starts another."""
        with self._lock:
            if not self._process or self._process.end:
                process = self._start()
                try:
                    doubler = process.new_held()
                    process.ask("load", SECONDS_TO_START, number=doubler.number, model=_DOUBLER)
                except BaseException:
                    process.close()
                    raise
                self._process, self._doubler, process.on_fault = process, doubler, self._fail
            return self._process

    def compiled(self, model: dict[str, Any], constants: Sequence[numpy.ndarray]) -> numpy.ndarray:
        """In a second process, so that calls go on meanwhile."""
        with self._compiler_lock:
            if not self._compiler or self._compiler.end:
                self._compiler = self._start()
            self._compiles += 1
            try:
                return self._compiler.ask("compile", SECONDS_TO_BUILD, constants, model=model).arrays[0]
            finally:
                timer = threading.Timer(_SECONDS_OF_AN_IDLE_COMPILER, self._close_idle_compiler, [self._compiles])
                timer.name, timer.daemon = "modcache plug-in", True
                timer.start()

    def _close_idle_compiler(self, compiles: int) -> None:
        with self._compiler_lock:
            if self._compiler and compiles == self._compiles:
                self._compiler.close()

    def _start(self) -> PluginProcess:
        stack, process = self.stack, PluginProcess(self.stack.environment())
        try:
            found = process.ask(
                "open", SECONDS_TO_START, package=stack.package, hardware=stack.hardware, options=stack.options
            ).words
        except BaseException:
            process.close()
            raise
        self._description = f"{'emulated on the CPU' if self.is_emulated else found['chip']}, {found['versions']}"
        return process

    def _fail(self, cause: str) -> None:
        self.health.fail(cause)
