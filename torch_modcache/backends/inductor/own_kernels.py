"""Decides which products and convolutions of a graph go to our own kernels, and lays their operands out."""

from collections.abc import Callable
from typing import Any

import torch

from torch_modcache.backends import host
from torch_modcache.backends.inductor import tuning
from torch_modcache.kernels.operators import CONVOLUTION, LINEAR
from torch_modcache.plan.expressions import example
from torch_modcache.plan.recurrent_layers import RECURRENT_LAYERS, Layers, as_recurrence

aten = torch.ops.aten
# On Intel's processors MKL is at its best from about this many rows. On AMD's it never is.
_MOST_ROWS_ON_INTEL = 128
_ROWS_THAT_PAY_FOR_PACKING = 128


class CpuKernels:
    def __init__(self, capability: str) -> None:
        self.panel_width = {"AVX2": 16, "AVX512": 64}.get(capability, 0)  # 0: this processor gets torch's kernels

    def serve(self, weight: torch.Tensor) -> bool:
        return bool(self.panel_width and weight.is_cpu and weight.dtype is torch.float32 and example(weight.numel()))

    def serve_convolution(
        self, weight: torch.Tensor, stride: Any, padding: Any, dilation: Any, transposed: bool, groups: int
    ) -> bool:
        is_plain = weight.ndim == 4 and groups == 1 and set(dilation) == {1} and not transposed
        return is_plain and all(type(n) is int for n in (*stride, *padding, *weight.shape)) and self.serve(weight)

    def call(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the operator, or our kernel where that is faster though the weights may change."""
        ways: dict[Any, Callable[..., Any]] = {
            aten.mm.default: lambda x, other: self._product(None, x, other),
            aten.addmm.default: self._product,
            aten.convolution.default: self._convolution,
            aten.convolution_backward.default: self._convolution_backward,
        }
        result = ways[operator](*args) if operator in ways and not kwargs else None
        return operator(*tuning.in_one_layout(operator, args), **kwargs) if result is None else result

    def _product(self, bias: torch.Tensor | None, x: torch.Tensor, other: torch.Tensor) -> Any:
        weight, rows, features = other.t(), example(x.shape[0]), other.shape[1]
        if not self.serve(weight) or (bias is not None and list(map(example, bias.shape)) != [example(features)]):
            return None
        bias = None if bias is None else bias.expand(features).contiguous()
        is_linear = list(map(example, weight.stride())) == [example(weight.shape[1]), 1]
        if is_linear and (_is_amd() or rows <= _MOST_ROWS_ON_INTEL):
            return LINEAR.overload(x.contiguous(), weight.contiguous(), bias)
        return self.linear(x, weight, bias) if _packing_pays(rows) and type(features) is int else None

    def _convolution(
        self, x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any, padding: Any, *rest: Any
    ) -> Any:
        dilation, transposed, _, groups = rest
        if not self.serve_convolution(weight, stride, padding, dilation, transposed, groups) or not _suits(x):
            return None
        return self.convolve(x, weight, bias, stride, padding)

    def _convolution_backward(self, tangent: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
        """With stride 1, the input's gradient is a convolution with the weight turned round."""
        _, stride, padding, dilation, transposed, _, groups, wanted = rest
        if not (
            wanted[0] and self.serve_convolution(weight, stride, padding, dilation, transposed, groups) and _suits(x)
        ):
            return None
        margins = [weight.shape[2] - 1 - padding[0], weight.shape[3] - 1 - padding[-1]]
        if set(stride) != {1} or min(margins) < 0:
            return None
        others = (
            aten.convolution_backward(tangent, x, weight, *rest[:-1], [False, *wanted[1:]])
            if any(wanted[1:])
            else [None] * 3
        )
        return self.convolve(tangent, weight.transpose(0, 1).flip(2, 3), None, stride, margins), *others[1:]

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Packs the weight, as `convolve` does. That pays if it is done once, or for many rows."""
        return self._run(x[None, None], weight[:, None, None], bias, None, 1, 1, False)[0, 0]

    def convolve(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: Any,
        stride: Any,
        padding: Any,
        residual: Any = None,
        relu: bool = False,
    ) -> torch.Tensor:
        x, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
        residual = None if residual is None else residual.permute(0, 2, 3, 1)
        x = aten.constant_pad_nd(x, [0, 0, *[padding[-1]] * 2, *[padding[0]] * 2]) if any(padding) else x
        return self._run(x, weight, bias, residual, stride[0], stride[-1], relu).permute(0, 3, 1, 2)

    def _run(self, x: torch.Tensor, weight: torch.Tensor, bias: Any, residual: Any, *settings: Any) -> Any:
        """Every tensor has its channels last."""
        features, width = weight.shape[0], self.panel_width
        padded = aten.constant_pad_nd(weight, [0] * 7 + [-features % width]) if features % width else weight
        panels = padded.unflatten(0, (-1, width)).permute(0, 2, 3, 4, 1).contiguous()
        bias = weight.new_zeros(features) if bias is None else bias.contiguous()
        added = None if residual is None else residual.contiguous()
        return CONVOLUTION.overload(x.contiguous(), panels, bias, added, *settings)


def with_our_recurrence(call: Callable[..., Any], operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Inductor would unroll a recurrent layer, for one length."""
    if operator in RECURRENT_LAYERS and (layer := Layers.of(args)).suit_our_kernel:
        return as_recurrence(operator, layer, call)
    return call(operator, args, kwargs)


def _is_amd() -> bool:
    return host.cpu_vendor() == "AuthenticAMD"


def _packing_pays(rows: int) -> bool:
    return _is_amd() and rows >= _ROWS_THAT_PAY_FOR_PACKING


def _suits(image: torch.Tensor) -> bool:
    """Whether it is channels-last already, and large enough."""
    channels = example(image.shape[1])
    return channels > 1 and example(image.stride(1)) == 1 and _packing_pays(example(image.numel()) // channels)
