"""Turns each recurrent layer into a product with all of its inputs, and a step that goes through time."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_modcache.native.lowering.kernel_steps import KernelStep, add_step
from torch_modcache.native.lowering.typed_graph import add_node
from torch_modcache.operators.recurrence import RECURRENCE, RECURRENCE_BACKWARD, Cell
from torch_modcache.operators.recurrent_layers import RECURRENT_LAYERS, Layers
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten
_STEPS = {RECURRENCE: "recurrence", RECURRENCE_BACKWARD: "recurrence_backward"}
_OPERANDS = 5  # of either. Their settings follow.


def lower_recurrences(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in RECURRENT_LAYERS and _suits_our_step(node):
            with graph.inserting_before(node):
                results = _add_layer(node, RECURRENT_LAYERS[node.target], Layers.of(node.args))
            for item in list(node.users):
                item.replace_all_uses_with(results[item.args[1]])
                graph.erase_node(item)
            graph.erase_node(node)
    for node in graph.nodes:
        if node.target in _STEPS:
            cell, *flags = node.args[_OPERANDS:]
            node.target = KernelStep(_STEPS[node.target], (Cell(cell).name.lower(), *flags))
            node.args = node.args[:_OPERANDS]


def _suits_our_step(node: fx.Node) -> bool:
    """A trace takes such layers one by one, and with time first."""
    layer = Layers.of(fx.node.map_arg(node.args, lambda source: source.meta[VALUE]))
    return layer.suit_our_kernel and layer.depth == 1 and not layer.batch_first


def _add_layer(node: fx.Node, cell: Cell, layer: Any) -> list[fx.Node]:
    """As `as_recurrence` does for tensors, except that no size is named, so that one program serves any."""

    def add(target: Any, *args: Any) -> fx.Node:
        return add_node(node.graph, target, args, {}, {})

    def stacked(tensors: Sequence[fx.Node], index: int) -> fx.Node:
        return add(aten.stack.default, [add(aten.select.int, tensor, 0, index) for tensor in tensors])

    sequence, share = layer.sequence.meta[VALUE], len(layer.weights) // layer.directions
    rows = add_step(node, KernelStep("flatten", (0, sequence.ndim - 2)), [layer.sequence], sequence.flatten(0, -2))
    outputs, finals = [], []
    for direction in range(layer.directions):
        inward, weight, *biases = layer.weights[direction * share : (direction + 1) * share]
        given = add(aten.addmm.default if biases else aten.mm.default, *biases[:1], rows, add(aten.t.default, inward))
        operands = [given, weight, biases[1] if biases else None, stacked(layer.states, direction), layer.batch_sizes]
        results = add(RECURRENCE, *operands, int(cell), bool(direction), False)
        outputs.append(add(operator.getitem, results, 0))
        finals.append(add(operator.getitem, results, 1))
    joined = add(aten.cat.default, outputs, 1)
    example = joined.meta[VALUE].unflatten(0, sequence.shape[:-1])
    output = add_step(node, KernelStep("unflatten_as"), [joined, layer.sequence], example)
    return [output, *(stacked(finals, part) for part in range(len(layer.states)))]
