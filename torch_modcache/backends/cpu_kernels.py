"""The operators that stand for cpu_kernels.cpp in a graph. They exist only in the compiler process."""

from functools import cache
from typing import Any

import torch

from torch_modcache.backends import host
from torch_modcache.plan.expressions import example

aten = torch.ops.aten
_HANDLE = "AtenTensorHandle"
# On Intel's processors MKL is at its best from about this many rows. On AMD's it never is.
_MOST_ROWS_ON_INTEL = 128


@cache
def inductor_options() -> dict[str, Any]:
    """Defines the operators, and tells Inductor to call them as C functions."""
    torch.library.define("modcache::modcache_linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
    torch.library.define(
        "modcache::modcache_convolution",
        "(Tensor x, Tensor panels, Tensor bias, Tensor? residual, int down, int across, bool relu) -> Tensor",
    )
    torch.library.register_fake("modcache::modcache_linear", _linear_result)
    torch.library.register_fake("modcache::modcache_convolution", _convolution_result)
    parameters = {
        "linear": f"{_HANDLE}, {_HANDLE}, {_HANDLE}*",
        "convolution": f"{_HANDLE}, {_HANDLE}, {_HANDLE}, {_HANDLE}*, int64_t, int64_t, int32_t",
    }
    functions = {
        getattr(torch.ops.modcache, f"modcache_{name}").default: [
            f"AOTITorchError aoti_torch_cpu_modcache_{name}({given}, {_HANDLE}*)"
        ]
        for name, given in parameters.items()
    }
    return {"aot_inductor.custom_ops_to_c_shims": functions}


def _linear_result(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _convolution_result(
    x: torch.Tensor, panels: torch.Tensor, bias: torch.Tensor, residual: Any, down: int, across: int, relu: bool
) -> torch.Tensor:
    height, width = (x.shape[1] - panels.shape[1]) // down + 1, (x.shape[2] - panels.shape[2]) // across + 1
    return x.new_empty(x.shape[0], height, width, bias.shape[0])


class CpuKernels:
    def __init__(self, capability: str) -> None:
        self.panel_width = {"AVX2": 16, "AVX512": 64}.get(capability, 0)  # 0: this processor gets torch's kernels

    def serve(self, weight: torch.Tensor) -> bool:
        return bool(self.panel_width and weight.is_cpu and weight.dtype is torch.float32 and example(weight.numel()))

    def call(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the operator, or the kernel for a linear layer with live weights."""
        if operator in (aten.mm.default, aten.addmm.default) and not kwargs:
            *bias, x, transposed = args
            weight = transposed.t()
            is_linear = list(map(example, weight.stride())) == [example(weight.shape[1]), 1]
            is_linear &= all(list(map(example, one.shape)) == [example(weight.shape[0])] for one in bias)
            gains = host.cpu_vendor() == "AuthenticAMD" or example(x.shape[0]) <= _MOST_ROWS_ON_INTEL
            if is_linear and gains and self.serve(weight):
                added = bias[0].expand(weight.shape[0]).contiguous() if bias else None
                return torch.ops.modcache.modcache_linear(x.contiguous(), weight.contiguous(), added)
        return operator(*args, **kwargs)

    def convolve(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        stride: tuple[int, int] = (1, 1),
        residual: torch.Tensor | None = None,
        relu: bool = False,
    ) -> torch.Tensor:
        """Every tensor has its channels last. It packs the weight, which pays only where that is done once."""
        features, width = weight.shape[0], self.panel_width
        padded = aten.constant_pad_nd(weight, [0] * 7 + [-features % width]) if features % width else weight
        panels = padded.unflatten(0, (-1, width)).permute(0, 2, 3, 4, 1).contiguous()
        bias = weight.new_zeros(features) if bias is None else bias.contiguous()
        added = None if residual is None else residual.contiguous()
        result: torch.Tensor = torch.ops.modcache.modcache_convolution(
            x.contiguous(), panels, bias, added, *stride, relu
        )
        return result
