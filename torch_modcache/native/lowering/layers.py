"""Turns the layers that the patterns have found into steps, and adds the operators that pack their weights."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from torch_modcache.native.lowering.attention import lower_attention
from torch_modcache.native.lowering.kernel_steps import KernelStep, Window, add_step
from torch_modcache.native.lowering.terms import dtype_name
from torch_modcache.native.lowering.typed_graph import add_node, recorded
from torch_modcache.native.packing import FEATURES_IN_PANEL, PANELS, WINOGRAD_PANELS
from torch_modcache.operators.quantizing import Weight
from torch_modcache.passes.freezing.frozen_layers import (
    Activation,
    Attention,
    Convolution,
    FrozenLayer,
    Linear,
    factors_and_shifts,
    folded,
    joined,
)
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten
# Winograd's weights are four times as large, and must be used for this many squares of outputs to pay.
_SQUARES_FOR_PREPARED_WEIGHTS, _SQUARES_FOR_LIVE_WEIGHTS = 12, 96
_FEWEST_CHANNELS_FOR_WINOGRAD, _WINOGRAD_CHANNEL_STEP = 32, 16
_FEWEST_DEPTHWISE_CHANNELS = 16
_NUMBERS_IN_A_WORD = {"bf16": 2, "int8": 4, "int8 weights": 4, "int4": 4}  # int4 comes in pairs


class LayerStep(KernelStep):
    """Its operands are the input, the weights, their extra, the bias and the residual."""

    def __init__(self, layer: FrozenLayer, kind: str, features: int, window: Window) -> None:
        is_rough = layer.may_round and layer.activation is Activation.GELU
        self.kind, self.window = kind.replace(" ", "_"), window
        activation = "rough_gelu" if is_rough else layer.activation.value
        super().__init__(f"layer {self.kind}", (features, str(window), activation, dtype_name(layer.kept_dtype)))

    @property
    def dtype(self) -> Any:
        return self.settings[-1]

    @dtype.setter
    def dtype(self, name: str) -> None:
        self.settings = (*self.settings[:-1], name)


class _Packed(NamedTuple):
    weights: Any
    extra: Any
    bias: Any


def lower_layers(graph: fx.Graph) -> None:
    ways: dict[type, Any] = {Linear: _lower_linear, Convolution: _lower_convolution, Attention: lower_attention}
    for node in list(graph.nodes):
        if lower_layer := ways.get(type(node.target)):
            lower_layer(node, node.target)
            for item in list(node.users):
                graph.erase_node(item)
            graph.erase_node(node)


def _lower_linear(node: Any, layer: Linear) -> None:
    def pack(weights: Any, biases: Any) -> _Packed:
        numbers, scales = zip(*weights, strict=True)
        weight = Weight(layer.precision, joined(numbers)[:, :, None, None], joined(scales))
        return _packed(weight, joined(biases), None)

    x, weights, biases = node.args
    counts = [numbers.meta[VALUE].shape[0] for numbers, _ in weights]
    step = LayerStep(layer, layer.precision, sum(counts), Window())
    example = node.meta[VALUE].new_empty(node.meta[VALUE].shape[0], sum(counts))
    whole = add_step(node, step, [x, *recorded(pack, node, weights, biases), None], example)
    for item in node.users:
        start = sum(counts[: item.args[1]])
        with node.graph.inserting_before(node):
            bounds = [whole, 1, start, start + counts[item.args[1]]]
            item.replace_all_uses_with(add_node(node.graph, aten.slice.Tensor, bounds, {}, {}) if counts[1:] else whole)


def _lower_convolution(node: Any, layer: Convolution) -> None:
    x, stored, bias, norm, residual = node.args
    stride, padding, dilation, *_, groups = layer.arguments
    features, channels_in_group, *extent = stored[0].meta[VALUE].shape
    window, (left, right, top, bottom) = Window.of(extent, stride, padding, dilation), layer.added_padding
    window = window._replace(
        top=window.top + top, bottom=window.bottom + bottom, left=window.left + left, right=window.right + right
    )
    is_depthwise = channels_in_group == 1 and features == groups >= _FEWEST_DEPTHWISE_CHANNELS and not window.is_dilated
    kind = "depthwise" if is_depthwise else "grouped" if groups > 1 else layer.precision
    if kind == "float32" and _suits_winograd(x.meta[VALUE], features, window, layer.has_live_weights):
        kind = "winograd"

    def pack(stored: Any, bias: Any, norm: Any) -> _Packed:
        weight, factors = Weight(layer.precision, *stored), None
        if norm and kind in ("float32", "winograd"):  # which saves a pass over the weights
            factors, bias = factors_and_shifts(bias, *norm)
        elif norm:
            weight, bias = folded(weight, bias, *norm)
        numbers = weight.numbers if extent[1:] else weight.numbers[:, :, None]
        if groups > 1:
            return _Packed(_dense(numbers.permute(2, 3, 1, 0).float()), None, _as_float32(bias))
        packed = _packed(weight._replace(numbers=numbers), bias, factors)
        return packed._replace(extra=WINOGRAD_PANELS(packed.weights)) if kind == "winograd" else packed

    weights, extra, bias = recorded(pack, node, stored, bias, norm)
    if groups > 1 and layer.has_live_weights:
        weights = add_step(node, KernelStep("in_order", ((0, 1, 2, 3),)), [weights], weights.meta[VALUE])
    step = LayerStep(layer, kind, features, window)
    node.replace_all_uses_with(add_step(node, step, [x, weights, extra, bias, residual], node.meta[VALUE]))


def _suits_winograd(x: torch.Tensor, features: int, window: Window, has_live_weights: bool) -> bool:
    if window[:4] != (3, 3, 1, 1) or window.is_dilated:
        return False
    batch, channels, height, width = x.shape
    squares = batch * math.ceil(height / 4) * math.ceil(width / 4)
    return (
        channels % _WINOGRAD_CHANNEL_STEP == 0
        and min(channels, features) >= _FEWEST_CHANNELS_FOR_WINOGRAD
        and squares >= (_SQUARES_FOR_LIVE_WEIGHTS if has_live_weights else _SQUARES_FOR_PREPARED_WEIGHTS)
    )


def _packed(weight: Weight, bias: Any, factors: Any) -> _Packed:
    """The weight's numbers are [feature, channel, height, width]."""
    precision, numbers, scales = weight
    features = numbers.shape[0]
    if precision == "float32":
        return _Packed(PANELS(numbers.flatten(2).transpose(1, 2), factors), None, _as_float32(bias))
    # Each row of the window is a whole number of words.
    runs = _padded(numbers.permute(0, 2, 3, 1).flatten(2), _NUMBERS_IN_A_WORD[precision])
    panels = PANELS(runs.contiguous().flatten().view(torch.int32).view(features, 1, -1), None)
    extra = None
    if precision == "int4":
        extra = PANELS(scales[:, None], None)
    elif precision == "int8":
        sums = numbers.sum((1, 2, 3), dtype=torch.int32).float()
        extra = _padded(torch.stack([scales.flatten(), sums]), FEATURES_IN_PANEL)
    elif precision == "int8 weights":
        extra = _padded(scales.flatten(), FEATURES_IN_PANEL).contiguous()
    return _Packed(panels, extra, _as_float32(bias))


def _padded(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -tensor.shape[-1] % multiple
    return functional.pad(tensor, [0, missing]) if missing else tensor


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_float32(bias: Any) -> Any:
    return None if bias is None else bias.float()
