"""Torch's settings that let its kernels compute float32 in TF32 or bfloat16. They hold for one process."""

import contextlib
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch

_KERNELS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


def current_modes() -> dict[str, Any]:
    modes = {name: attrgetter(name)(torch.backends).fp32_precision for name in _KERNELS}
    # Torch's older settings, which its compiler reads too. They raise if the newer ones contradict them.
    with contextlib.suppress(RuntimeError):
        modes["products"] = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        modes["cudnn"] = torch.backends.cudnn.allow_tf32
    return modes


def adopt_modes(modes: Mapping[str, Any]) -> None:
    if "products" in modes:
        torch.set_float32_matmul_precision(modes["products"])
    if "cudnn" in modes:
        torch.backends.cudnn.allow_tf32 = modes["cudnn"]
    for name in _KERNELS:
        attrgetter(name)(torch.backends).fp32_precision = modes[name]
