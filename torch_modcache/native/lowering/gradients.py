"""Parts of backward operators that our forward kernels can compute."""

from typing import Any

import torch
from torch import fx

from torch_modcache.native.lowering.typed_graph import recorded, used_items
from torch_modcache.symbolic.traced import IS_SIZED_BY_CALL, VALUE

aten = torch.ops.aten
_PIXELS_THAT_PAY_FOR_PACKING = 128


def split_convolution_gradients(graph: fx.Graph) -> None:
    """With stride 1, the input's gradient is a convolution with the weight turned round. Torch keeps the other two."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        items = used_items(node)
        if 0 not in items or (margins := _margins_of_transposed(node)) is None:
            continue
        gradient = recorded(_convolved_back, node, node.args[0], node.args[2], margins)
        for item in items.pop(0):
            item.replace_all_uses_with(gradient)
        node.update_arg(10, [False, 1 in items, 2 in items])


def _margins_of_transposed(node: Any) -> list[int] | None:
    tangent, _, source, _, stride, padding, dilation, transposed, _, groups, _ = node.args
    weight, example = source.meta[VALUE], tangent.meta[VALUE]
    is_plain = all(step == 1 for step in (*stride, *dilation, groups)) and not transposed
    is_fixed = all(type(amount) is int for amount in padding) and not source.meta[IS_SIZED_BY_CALL]
    if not (is_plain and is_fixed and weight.ndim == example.ndim == 4 and weight.dtype is torch.float32):
        return None
    margins = [weight.shape[2] - 1 - padding[0], weight.shape[3] - 1 - padding[-1]]
    is_large = example.numel() >= _PIXELS_THAT_PAY_FOR_PACKING * example.shape[1] > 0
    return margins if is_large and min(margins) >= 0 else None


def _convolved_back(tangent: torch.Tensor, weight: torch.Tensor, margins: list[int]) -> torch.Tensor:
    turned = (weight if weight.shape[2:] == (1, 1) else weight.flip(2, 3)).transpose(0, 1)
    result: torch.Tensor = aten.convolution.default(tangent, turned, None, [1, 1], margins, [1, 1], False, [0, 0], 1)
    return result
