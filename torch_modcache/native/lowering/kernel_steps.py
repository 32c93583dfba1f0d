"""Nodes that are one step of a program already."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache.native.lowering.typed_graph import add_node, used_items
from torch_modcache.symbolic.traced import IS_SIZED_BY_CALL, VALUE


class KernelStep:
    """The target of such a node. The step's words are the node's arguments, and then the settings."""

    __name__ = "step"  # fx asks each function for its name

    def __init__(self, name: str, settings: tuple[Any, ...] = ()) -> None:
        self.name, self.settings = name, settings

    def __call__(self, *_: Any) -> None:
        raise TypeError("only the library runs a step")


class Window(NamedTuple):
    height: int = 1
    width: int = 1
    down: int = 1
    across: int = 1
    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0
    row_spacing: int = 1
    column_spacing: int = 1

    @classmethod
    def of(cls, extent: Sequence[int], stride: list[int], padding: list[int], dilation: list[int]) -> "Window":
        """From the arguments of a convolution of lines or of images."""
        height, down, above, spacing = (extent[0], stride[0], padding[0], dilation[0]) if extent[1:] else (1, 1, 0, 1)
        return cls(height, extent[-1], down, stride[-1], above, above, padding[-1], padding[-1], spacing, dilation[-1])

    @property
    def is_dilated(self) -> bool:
        return (self.row_spacing, self.column_spacing) != (1, 1)

    @property
    def is_pointwise(self) -> bool:
        return self.height == self.width == 1 and not (self.top or self.bottom or self.left or self.right)

    def __str__(self) -> str:
        *plain, row_spacing, column_spacing = map(str, self)
        return " ".join([*plain, "dilated", row_spacing, column_spacing] if self.is_dilated else plain)


def add_step(before: fx.Node, step: KernelStep, operands: Sequence[Any], example: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(step, tuple(operands))
    node.meta[VALUE], node.meta[IS_SIZED_BY_CALL] = example, True
    return node


def add_step_with_results(
    before: fx.Node, step: KernelStep, operands: Sequence[Any], examples: Sequence[torch.Tensor]
) -> list[fx.Node]:
    node = add_step(before, step, operands, tuple(examples))
    with before.graph.inserting_before(before):
        return [add_node(before.graph, operator.getitem, (node, n), {}, {}) for n in range(len(examples))]


def replace_results(node: fx.Node, results: Sequence[Any]) -> None:
    """Of an operator that has several. None leaves that one with the operator."""
    for position, items in used_items(node).items():
        for item in items if results[position] else ():
            item.replace_all_uses_with(results[position])
