"""Transposed convolutions and the gradients of convolutions, as plain convolutions and two steps of their own."""

import math
from typing import Any

import torch
from torch import fx

from torch_modcache.native.lowering.kernel_steps import KernelStep, Window, add_step, replace_results
from torch_modcache.native.lowering.typed_graph import recorded, used_items
from torch_modcache.passes.freezing.patterns import has_a_fixed_window
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten
_PIXELS_THAT_PAY_FOR_PACKING = 128
_MOST_OVERLAPS = 9  # of the windows on one pixel. Before they are folded, they take so many times the result's memory.


def rewrite_convolutions(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        _rewrite_transposed(node)
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        _rewrite_gradients(node)


def _window_of(x: fx.Node, weight: fx.Node, settings: Any) -> Window | None:
    """None unless our kernels take it. The settings are torch's, from the stride to the groups."""
    stride, padding, dilation, _, _, groups = settings
    if has_a_fixed_window(x, weight, settings) and groups == 1 and weight.meta[VALUE].dtype is torch.float32:
        return Window.of(weight.meta[VALUE].shape[2:], stride, padding, dilation)
    return None


def _suits_folding(window: Window) -> bool:
    return window.height * window.width <= _MOST_OVERLAPS * window.down * window.across


def _rewrite_transposed(node: Any) -> None:
    x, weight, bias, _, _, _, is_transposed, added, _ = node.args
    if is_transposed and (window := _window_of(x, weight, node.args[3:])) and _suits_folding(window):
        step = KernelStep("fold", (str(window), added[0] if weight.meta[VALUE].ndim == 4 else 0, added[-1]))
        if node.meta[VALUE].numel():
            windows = recorded(_whole_windows, node, x, weight)
            node.replace_all_uses_with(add_step(node, step, [windows, None, bias], node.meta[VALUE]))


def _rewrite_gradients(node: Any) -> None:
    tangent, x, weight, _, _, _, _, is_transposed, *_ = node.args
    example, wanted = tangent.meta[VALUE], used_items(node)
    is_large = example.numel() >= _PIXELS_THAT_PAY_FOR_PACKING * example.shape[1] > 0
    if is_transposed or not is_large or not (window := _window_of(x, weight, node.args[4:10])):
        return
    gradients = [_of_input(node, window) if 0 in wanted else None, None, None]
    if 1 in wanted:
        gradients[1] = add_step(node, KernelStep("weight_gradient", (str(window),)), [x, tangent], node.meta[VALUE][1])
    if 2 in wanted:
        gradients[2] = recorded(lambda given: given.sum([0, *range(2, given.ndim)]), node, tangent)
    replace_results(node, gradients)
    node.update_arg(10, [0 in wanted and not gradients[0], False, False])


def _of_input(node: Any, window: Window) -> fx.Node | None:
    tangent, x, weight = node.args[:3]
    spacings = [window.row_spacing, window.column_spacing]
    margins = [(window.height - 1) * spacings[0] - window.top, (window.width - 1) * spacings[1] - window.left]
    if window.down == window.across == 1 and min(margins) >= 0:
        rank = weight.meta[VALUE].ndim - 2
        gradient: fx.Node = recorded(_convolved_back, node, tangent, weight, margins[-rank:], spacings[-rank:])
        return gradient
    if not _suits_folding(window):
        return None
    windows = recorded(_whole_windows, node, tangent, weight)
    return add_step(node, KernelStep("fold", (str(window), 0, 0)), [windows, x, None], node.meta[VALUE][0])


def _convolved(x: torch.Tensor, weight: torch.Tensor, padding: list[int], dilation: list[int]) -> Any:
    return aten.convolution.default(
        x, weight, None, [1] * len(padding), padding, dilation, False, [0] * len(padding), 1
    )


def _convolved_back(tangent: torch.Tensor, weight: torch.Tensor, margins: list[int], dilation: list[int]) -> Any:
    """Without strides, that is a convolution with the weight turned round."""
    turned = weight if math.prod(weight.shape[2:]) == 1 else weight.flip(list(range(2, weight.ndim)))
    return _convolved(tangent, turned.transpose(0, 1), margins, dilation)


def _whole_windows(x: torch.Tensor, weight: torch.Tensor) -> Any:
    """Each pixel gets all that it adds to the result, tap after tap."""
    rank = weight.ndim - 2
    return _convolved(x, weight.movedim(1, -1).flatten(1).t()[(..., *[None] * rank)], [0] * rank, [1] * rank)
