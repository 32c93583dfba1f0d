"""Facts about this machine that generated code depends on."""

import os
import platform
import shutil
import sys
from functools import cache

import torch

from torch_modcache.cache.keys import digest

# Prefixes of the CPU flags that a compiler can make use of. Others differ between equal machines.
_INSTRUCTION_SETS = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "abm", "popcnt", "movbe", "adx", "gfni", "xop")
_ARM_INSTRUCTION_SETS = ("asimd", "sve", "sme", "bf16", "i8mm", "fphp", "atomics")


def cxx_compiler() -> str:
    """The compiler that Inductor will call."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def missing_compiler() -> str | None:
    return None if shutil.which(cxx_compiler()) else f"the C++ compiler {cxx_compiler()} is not on PATH"


@cache
def cpu_features() -> str:
    flags = [platform.machine()]
    if sys.platform == "linux":
        with open("/proc/cpuinfo") as cpuinfo:
            line = next((line for line in cpuinfo if line.startswith(("flags", "Features"))), "")
        flags += sorted(flag for flag in line.split() if flag.startswith(_INSTRUCTION_SETS + _ARM_INSTRUCTION_SETS))
    return f"{torch.backends.cpu.get_cpu_capability()} {digest(' '.join(flags))[:12]}"


def native_target(device: str) -> dict[str, str]:
    system = f"{sys.platform} {os.confstr('CS_GNU_LIBC_VERSION') if sys.platform == 'linux' else ''}"
    target = {"CPU features": cpu_features(), "operating system": system, "torch build": torch.version.git_version}
    if device.startswith("cuda"):
        properties = torch.cuda.get_device_properties(device)
        target["GPU"] = f"{properties.name} sm_{properties.major}{properties.minor} CUDA {torch.version.cuda}"
    return target
