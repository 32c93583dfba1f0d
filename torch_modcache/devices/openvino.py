"""Intel's NPU and GPU, and any CPU, through OpenVINO."""

import importlib.util
import os
from functools import cache, cached_property
from typing import Any

import numpy

from torch_modcache.devices.device import Device
from torch_modcache.devices.openvino_forks import inheritance
from torch_modcache.errors import summarize

PREFIX = "openvino:"
KINDS = ("NPU", "GPU", "CPU")


def not_installed() -> str | None:
    return None if importlib.util.find_spec("openvino") else "OpenVINO is not installed: install the extra [openvino]"


def import_openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # read on import, which otherwise reports to Intel
    import openvino

    return openvino


@cache
def core() -> Any:
    return inheritance.watch(import_openvino().Core())


def settings(unit: str) -> dict[str, Any]:
    """Never CACHE_DIR: a compiled model holds the weights."""
    if unit.startswith("NPU"):
        return {"NPU_BYPASS_UMD_CACHING": True}  # or the driver keeps the compiled model on disk
    # Otherwise some chips compute in half precision. Pinned threads would fight with torch's.
    chosen = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return {**chosen, "NUM_STREAMS": 0} if inheritance.threads_are_lost else chosen


class OpenVINODevice(Device):
    backends = ("openvino",)
    runs_torch = False

    def __init__(self, unit: str) -> None:
        self.name, self._unit = PREFIX + unit, unit

    @property
    def computes_in_half_precision(self) -> bool:
        return self._unit.startswith("NPU")

    def absence(self) -> str | None:
        if reason := not_installed():
            return reason
        try:
            found = core().available_devices
        except Exception as error:
            return f"OpenVINO does not load: {summarize(error)}"
        if self._unit in found or f"{self._unit}.0" in found:
            return None
        return f"OpenVINO finds only {', '.join(found)}"

    def description(self) -> str:
        if self.health.absence:
            return ""
        return (
            f"{core().get_property(self._unit, 'FULL_DEVICE_NAME').strip()}, OpenVINO {import_openvino().__version__}"
        )

    def budget(self) -> int | None:
        name = f"{self._unit[:3]}_DEVICE_TOTAL_MEM_SIZE"
        if self.health.absence or name not in core().get_property(self._unit, "SUPPORTED_PROPERTIES"):
            return None
        return int(core().get_property(self._unit, name)) * 4 // 5

    def probe(self, needed_bytes: int) -> None:
        if inheritance.obstacle(self._unit):  # no outage, since it will not end; each build gives the cause
            return
        try:
            with inheritance.building(self._unit):
                result = self._doubler.create_infer_request().infer([numpy.ones(8, numpy.float32)])
        except Exception:
            vars(self).pop("_doubler", None)  # a device that has been reset needs it compiled again
            raise
        if result[0][0] != 2:
            raise RuntimeError("it computes wrong results")

    @cached_property
    def _doubler(self) -> Any:
        openvino = import_openvino()
        value = openvino.opset13.parameter([8], numpy.float32)
        model = openvino.Model(openvino.opset13.add(value, value), [value])
        return core().compile_model(model, self._unit, settings(self._unit))
