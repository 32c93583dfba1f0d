"""Has int8 layers pass their wide images as bytes, which halves what goes through memory.

Each pixel has a range of its own, which the layer that writes it measures. So a pointwise layer reads the bytes that
it would have made itself, and only a residual is rounded further.
"""

from typing import Any

from torch import fx

from torch_modcache.native.lowering.layers import LayerStep
from torch_modcache.symbolic.traced import VALUE

_CHANNEL_STEP = 64  # as in src/kernels/table.h
# Fewer channels would save less than the range takes, and fewer pixels stay in the cache anyway.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 256, 128


def pass_bytes(graph: fx.Graph) -> None:
    nodes: list[Any] = list(graph.nodes)
    for node in filter(_is_int8_convolution, nodes):
        _, channels, height, width = node.meta[VALUE].shape
        is_wide = channels >= _FEWEST_CHANNELS and channels % _CHANNEL_STEP == 0 and height * width >= _FEWEST_PIXELS
        if is_wide and all(_takes_bytes(user, node) for user in node.users):
            node.target.dtype = "uint8"


def _is_int8_convolution(node: fx.Node) -> bool:
    return isinstance(node.target, LayerStep) and node.target.kind == "int8" and node.meta[VALUE].ndim == 4


def _takes_bytes(user: Any, image: fx.Node) -> bool:
    return _is_int8_convolution(user) and (user.args[0] is not image or user.target.window.is_pointwise)
