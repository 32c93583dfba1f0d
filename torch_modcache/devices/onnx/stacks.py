"""What differs between the four devices: the plug-in, its settings, and what the machine must have."""

import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch_modcache.to_onnx import dialects
from torch_modcache.to_onnx.model import Dialect

_QUIET = {"ORT_DISABLE_TELEMETRY": "1"}
# Drivers keep compiled shaders on disk. Those hold no weights, but they show what the model is made of.
_NO_SHADER_CACHE = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}
_SOFTWARE_DRIVERS = ("lvp_icd*.json", "vk_swiftshader_icd.json")


class Missing(Exception):
    """Says what the machine lacks."""


class Stack(NamedTuple):
    extra: str
    package: str
    dialect: Dialect
    hardware: str  # the kind that ONNX Runtime must find, or "" for an emulator
    options: dict[str, str]
    environment: Callable[[], dict[str, str]]  # of its process. It raises Missing.
    compiles: bool  # whether it makes code of its own for fixed sizes, which takes seconds

    def not_installed(self) -> str | None:
        is_there = all(map(importlib.util.find_spec, ("onnx", "onnxruntime", self.package)))
        return None if is_there else f"its plug-in is not installed: install the extra [{self.extra}]"


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _for_npu() -> dict[str, str]:
    if _is_x86():  # where the plug-in would emulate one without a word
        raise Missing("an x86-64 machine has no Qualcomm NPU")
    return _QUIET


def _for_emulator() -> dict[str, str]:
    if not (_is_x86() and sys.platform == "linux"):
        raise Missing("Qualcomm's emulator is for Linux on x86-64")
    return _QUIET


def _for_gpu() -> dict[str, str]:
    """A GPU without a driver must not pass for present because a software driver is."""
    hardware_only = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "0", "VK_LOADER_DRIVERS_DISABLE": "*lvp*,*swiftshader*"}
    return _QUIET | _NO_SHADER_CACHE | hardware_only


def _for_software_driver() -> dict[str, str]:
    named = [Path(name) for name in os.environ.get("VK_ICD_FILENAMES", "").split(os.pathsep) if name]
    roots = [sys.prefix, os.environ.get("CONDA_PREFIX"), "/usr/local", "/usr"]
    folders = [*(Path(root, "share/vulkan/icd.d") for root in roots if root), Path("/usr/lib/chromium")]
    candidates = named or [path for folder in folders for path in sorted(folder.glob("*.json"))]
    drivers = [str(path) for path in candidates if any(map(path.match, _SOFTWARE_DRIVERS)) and path.exists()]
    if not drivers:
        raise Missing(
            "there is no software driver for Vulkan: install lavapipe or SwiftShader, or name one in VK_ICD_FILENAMES"
        )
    files = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), os.pathsep.join(drivers))
    in_memory = {"XDG_RUNTIME_DIR": "/dev/shm"}  # where lavapipe may keep its buffers, in a file with no name
    return _QUIET | _NO_SHADER_CACHE | files | in_memory | {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}


_IN_FP16 = {"enable_htp_fp16_precision": "1"}
_SNAPDRAGON_8_GEN_3 = {"soc_model": "57", "htp_arch": "75"}
_NPU = Stack("qnn", "onnxruntime_qnn", dialects.HEXAGON, "NPU", _IN_FP16, _for_npu, compiles=True)
_GPU = Stack("webgpu", "onnxruntime_ep_webgpu", dialects.WEBGPU, "GPU", {}, _for_gpu, compiles=False)
STACKS = {
    "qnn": _NPU,
    "qnn:emulator": _NPU._replace(hardware="", options=_IN_FP16 | _SNAPDRAGON_8_GEN_3, environment=_for_emulator),
    "webgpu": _GPU,
    "webgpu:software": _GPU._replace(hardware="", environment=_for_software_driver),
}
