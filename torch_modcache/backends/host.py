"""Facts about this machine that generated code depends on."""

import ctypes
import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path

import torch

from torch_modcache.digests import digest

# Prefixes of the CPU flags that a compiler can make use of. Others differ between equal machines.
_INSTRUCTION_SETS = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "abm", "popcnt", "movbe", "adx", "gfni", "xop")
_ARM_INSTRUCTION_SETS = ("asimd", "sve", "sme", "bf16", "i8mm", "fphp", "atomics")
_PR_SVE_GET_VL, _PR_SVE_VL_LEN_MASK = 51, 0xFFFF


def cxx_compiler() -> str:
    """The compiler that Inductor will call."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def missing_compiler() -> str | None:
    return None if shutil.which(cxx_compiler()) else f"the C++ compiler {cxx_compiler()} is not on PATH"


@cache
def _processor() -> dict[str, str]:
    if sys.platform != "linux":
        return {}
    with open("/proc/cpuinfo") as cpuinfo:
        fields = [line.partition(":") for line in takewhile(str.strip, cpuinfo)]
    return {name.strip(): value.strip() for name, _, value in fields}


@cache
def cpu_flags() -> list[str]:
    flags = (_processor().get("flags") or _processor().get("Features", "")).split()
    usable = sorted(flag for flag in flags if flag.startswith(_INSTRUCTION_SETS + _ARM_INSTRUCTION_SETS))
    # Inductor builds for one width of SVE's vectors, which the same flags leave open.
    return [platform.machine(), *usable, *([f"sve_{_sve_bits()}"] if "sve" in usable else [])]


def _sve_bits() -> int:
    return int(8 * (ctypes.CDLL(None).prctl(_PR_SVE_GET_VL, *[ctypes.c_ulong(0)] * 4) & _PR_SVE_VL_LEN_MASK))


def flags_needed_by(parts: Mapping[str, str]) -> list[str]:
    """Of code with these parts in its key."""
    return [platform.machine()] if parts.get("CPU features") == platform.machine() else cpu_flags()


def cpu_features() -> str:
    vendor = _processor().get("vendor_id", "")
    return f"{vendor} {torch.backends.cpu.get_cpu_capability()} {digest(str(cpu_flags()))[:12]}"


@cache
def cxx_library() -> str:
    """The file name, with its version, of the libstdc++ that this process has. Code may need that one's symbols."""
    maps = Path("/proc/self/maps")
    found = re.search(rb"libstdc\+\+\.so[.\d]*", maps.read_bytes()) if maps.exists() else None
    return found[0].decode() if found else ""


def native_target(device: str) -> dict[str, str]:
    system = f"{sys.platform} {os.confstr('CS_GNU_LIBC_VERSION') if sys.platform == 'linux' else ''}"
    target = {"CPU features": cpu_features(), "operating system": system, "torch build": torch.version.git_version}
    target["C++ library"] = cxx_library()
    if device.startswith("cuda"):
        properties = torch.cuda.get_device_properties(device)
        target["GPU"] = f"{properties.name} sm_{properties.major}{properties.minor} CUDA {torch.version.cuda}"
    return target
