"""The two devices that run without their hardware."""

import os
from pathlib import Path

import pytest

from torch_modcache.devices import find_device

NPU, GPU = "qnn:emulator", "webgpu:software"
each_device = pytest.mark.parametrize("device", [NPU, GPU])
# As shares of a result's largest value.
TOLERANCES = {NPU: 1e-2, GPU: 1e-4}

# Where `make test` has put it, unless the system has SwiftShader.
for _driver in (Path(__file__).parents[2] / "build" / "vulkan").glob("share/vulkan/icd.d/lvp_icd*.json"):
    os.environ.setdefault("VK_ICD_FILENAMES", str(_driver))


def process_of(device):
    return find_device(device).process().process
