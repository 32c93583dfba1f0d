"""Lays a layer's operands out as our kernels take them. All that it does to weights can be prepared ahead."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from torch_modcache.kernels import operators
from torch_modcache.kernels.instructions import Instructions
from torch_modcache.kernels.operators import Activation, Kernel
from torch_modcache.operators.quantizing import Weight
from torch_modcache.plan.expressions import example

# Winograd's transformed weights are four times as large, and must be used for this many squares of outputs to pay.
SQUARES_FOR_PREPARED_WEIGHTS = 12
_FEWEST_CHANNELS_FOR_WINOGRAD = 32
_WEIGHTS_IN_A_WORD = {"float32": 1, "bf16": 2, "int8": 4, "int8 weights": 4, "int4": 4}  # int4 comes in pairs


class Settings(NamedTuple):
    """All of a layer but its tensors."""

    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, bottom, left, right
    activation: Activation = Activation.NONE
    gives_bf16: bool = False


def _call_in_a_trace(kernel: Kernel, *args: Any) -> torch.Tensor:
    result: torch.Tensor = kernel.overload(*args)
    return result


class Layers:
    """Images have the shape that torch gives them, [batch, channel, height, width], and their channels last."""

    def __init__(self, instructions: Instructions, call: Callable[..., torch.Tensor] = _call_in_a_trace) -> None:
        self.instructions, self._call = instructions, call

    def live_linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self._call(operators.LINEAR[x.dtype], x.contiguous(), weight.contiguous(), _contiguous(bias))

    def linear(self, x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, settings: Settings) -> torch.Tensor:
        weight = weight._replace(numbers=weight.numbers[:, None, None])
        return self._product(x[None, None], weight, bias, None, settings, False)[0, 0]

    def convolution(
        self,
        x: torch.Tensor,
        weight: Weight,
        bias: torch.Tensor | None,
        settings: Settings,
        residual: torch.Tensor | None = None,
        fewest_squares: int = SQUARES_FOR_PREPARED_WEIGHTS,
    ) -> torch.Tensor:
        batch, channels, height, width = map(example, x.shape)
        by_winograd = (
            (weight.precision, weight.numbers.shape[2:], settings.stride) == ("float32", (3, 3), (1, 1))
            and channels % self.instructions.lanes == 0
            and min(channels, weight.numbers.shape[0]) >= _FEWEST_CHANNELS_FOR_WINOGRAD
            and batch * math.ceil(height / 4) * math.ceil(width / 4) >= fewest_squares
        )
        weight = weight._replace(numbers=_channels_last(weight.numbers))
        result = self._product(_channels_last(x), weight, bias, _channels_last(residual), settings, by_winograd)
        return result.permute(0, 3, 1, 2)

    def depthwise(
        self, x: torch.Tensor, weight: torch.Tensor, bias: Any, settings: Settings, residual: Any = None
    ) -> torch.Tensor:
        channels, window = weight.shape[0], weight.shape[2:]
        taps = weight[:, 0].permute(1, 2, 0).float().contiguous()
        bias = taps.new_zeros(channels) if bias is None else bias.float().contiguous()
        tensors = _channels_last(x).contiguous(), taps, None, bias, _contiguous(_channels_last(residual))
        return self._call(operators.DEPTHWISE, *tensors, channels, *window, *_numbers(settings)).permute(0, 3, 1, 2)

    def attention(
        self, operands: list[torch.Tensor], mask: Any, scale: float, is_causal: bool, in_bf16: bool, gives_bf16: bool
    ) -> torch.Tensor:
        """`operands` are the query, the key and the value. `in_bf16` allows products in that format."""
        if mask is not None:
            mask = mask[(None,) * (4 - mask.ndim)]
            mask = _with_dense_rows(mask.expand(*mask.shape[:3], operands[1].shape[2]))
        kernel = operators.ATTENTION_BF16 if in_bf16 and self.instructions.has_bf16 else operators.ATTENTION
        return self._call(kernel, *map(_with_dense_rows, operands), mask, scale, is_causal, gives_bf16).transpose(1, 2)

    def decoding_attention(
        self, query: torch.Tensor, keys: list[torch.Tensor], values: list[torch.Tensor], mask: Any, scale: float
    ) -> torch.Tensor:
        """The keys and the values each come as one tensor, or as a cache and its new rows."""
        if mask is not None:
            mask = mask[(None,) * (4 - mask.ndim)].float()
            mask = _with_dense_rows(mask.expand(*mask.shape[:3], sum(part.shape[2] for part in keys)))
        old = map(_with_dense_rows, (query, keys[0], values[0]))
        new = [_with_dense_rows(keys[1]), _with_dense_rows(values[1])] if keys[1:] else [None, None]
        return self._call(operators.DECODING_ATTENTION[query.dtype], *old, *new, mask, scale).transpose(1, 2)

    def _product(
        self, x: torch.Tensor, weight: Weight, bias: Any, residual: Any, settings: Settings, by_winograd: bool
    ) -> torch.Tensor:
        """Every tensor has its channels last."""
        precision, numbers, scales = weight
        features, window = numbers.shape[0], numbers.shape[1:3]
        runs = _padded(numbers.flatten(2), 2, _WEIGHTS_IN_A_WORD[precision])
        if precision != "float32":
            runs = runs.contiguous().flatten().view(torch.int32).view(features, window[0], -1)
        panels = self._panels(runs)
        extra = None
        if by_winograd:
            extra = _transformed_for_winograd(panels.unflatten(2, (3, -1)))
        elif precision == "int4":
            extra = self._panels(scales[:, None])
        elif precision == "int8":
            sums = numbers.sum((1, 2, 3), dtype=torch.int32).float()
            extra = self._for_whole_panels(torch.stack([scales.flatten(), sums]))
        elif precision == "int8 weights":
            extra = self._for_whole_panels(scales.flatten())
        bias = self._for_whole_panels(
            numbers.new_zeros(features, dtype=torch.float32) if bias is None else bias.float()
        )
        if by_winograd:
            bias = torch.cat([bias, _has_designed_filter(numbers).float()[None]])
        tensors = x.contiguous(), panels, extra, bias, _contiguous(residual)
        kernel = operators.WINOGRAD if by_winograd else operators.CONVOLUTION[precision]
        return self._call(kernel, *tensors, features, *window, *_numbers(settings))

    def _panels(self, runs: torch.Tensor) -> torch.Tensor:
        """From [feature, run, word] to [panel, run, word, feature in the panel]."""
        width = self.instructions.panel_width
        return (
            _padded(runs, 0, width)
            .unflatten(0, (-1, width))
            .permute(0, 2, 3, 1)
            .clone(memory_format=torch.contiguous_format)
        )

    def _for_whole_panels(self, by_feature: torch.Tensor) -> torch.Tensor:
        return _padded(by_feature, by_feature.ndim - 1, self.instructions.panel_width).clone(
            memory_format=torch.contiguous_format
        )


def _has_designed_filter(weight: torch.Tensor) -> torch.Tensor:
    """Whether many of some feature's weights are zeros or round numbers, as no learned ones are.

    Such a filter counts exactly, or must not see some of its window, and Winograd's rounding would undo either.
    """
    steps = weight.flatten(1) * 16
    round_share = (steps == steps.round()).float().mean(1)
    return ((round_share > 1 / 4) & (steps != 0).any(1)).any()


def _transformed_for_winograd(panels: torch.Tensor) -> torch.Tensor:
    """From [panel, 3, 3, channel, feature] to [panel, 6, 6, channel, feature]."""
    for dim in (1, 2):
        first, middle, last = panels.unbind(dim)
        even_at_1, even_at_2 = first + last, first + 4 * last
        at_1 = [(even_at_1 + middle) / -6, (even_at_1 - middle) / -6]
        at_2 = [(even_at_2 + 2 * middle) / 24, (even_at_2 - 2 * middle) / 24]
        panels = torch.stack([first / 4, *at_1, *at_2, last], dim)
    return panels.contiguous()


def _numbers(settings: Settings) -> list[Any]:
    return [*settings.stride, *settings.padding, int(settings.activation), settings.gives_bf16]


def _padded(tensor: torch.Tensor, dim: int, multiple: int) -> torch.Tensor:
    missing = -tensor.shape[dim] % multiple if multiple > 1 else 0
    return functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, missing]) if missing else tensor


def _channels_last(image: Any) -> Any:
    return None if image is None else image.permute(0, 2, 3, 1)


def _contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if example(tensor.stride(-1)) == 1 else tensor.contiguous()
