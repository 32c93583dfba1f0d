"""Writes a step for each node of a graph: one of ours if there is one, and else a call of torch's kernel."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_modcache.errors import CompileError
from torch_modcache.native.lowering import layouts
from torch_modcache.native.lowering.fusion import Values, is_plain
from torch_modcache.native.lowering.kernel_steps import KernelStep
from torch_modcache.native.lowering.moves import WAYS, Site
from torch_modcache.native.lowering.numbers import write_without_numbers
from torch_modcache.native.lowering.typed_graph import symbol_names
from torch_modcache.native.lowering.writer import Slot, Unsupported, Writer
from torch_modcache.native.packing import PANELS, WINOGRAD_PANELS
from torch_modcache.native.program import Program
from torch_modcache.native.torch_calls import flattened
from torch_modcache.passes.freezing.constants import needed_nodes
from torch_modcache.passes.operators import named_arguments, short_name
from torch_modcache.plan.expressions import SymbolicArgument
from torch_modcache.plan.graph import Graph, Node, TensorSpec, encode_argument, operator_name
from torch_modcache.symbolic.traced import VALUE

_MOST_DIMS = 12  # as in src/view.h


def write_program(typed: fx.Graph, inputs: Sequence[fx.Node], graph: Graph, plainly: bool) -> Program:
    """It writes what the results need, back to the `inputs`."""
    values, names = Values(Writer(len(graph.symbols), len(inputs))), symbol_names(graph)
    values.slots |= zip(inputs, values.writer.inputs, strict=True)
    try:
        if plainly:
            for node, spec in zip(inputs, graph.inputs, strict=True):
                if is_plain(node.meta[VALUE], layouts.MOVABLE_DTYPES):
                    strides = list(map(SymbolicArgument, spec.renamed(names).strides))
                    values.slots[node] = values.writer.step("lay_out", values[node], strides)
        for node in needed_nodes(typed, inputs):
            _write_node(node, values, plainly)
        results: Any = typed.output_node().args[0]
        specs = [spec.renamed(names) for spec in graph.output_specs]
        return values.writer.finish([_result(*pair, values) for pair in zip(results, specs, strict=True)], specs)
    except Unsupported:
        raise CompileError("a tensor's layout depends on the sizes in a way that a program cannot hold") from None


def _write_node(node: Any, values: Values, plainly: bool) -> None:
    if node in values:  # it is one of several results of a fused operator
        return
    if node.target is operator.getitem:
        values.slots[node] = values[node.args[0]][node.args[1]]
        return
    examples = [one for one in flattened(node.meta[VALUE]) if one is not None]
    if not all(torch.is_tensor(one) and one.layout is torch.strided and one.ndim <= _MOST_DIMS for one in examples):
        raise CompileError(f"{node.target} gives something other than dense tensors of up to {_MOST_DIMS} dimensions")
    if not all(one.is_cpu for one in examples):
        raise CompileError(f"{node.target} gives a tensor that is not on the CPU")
    if isinstance(node.target, KernelStep):
        operands = [values[word] if isinstance(word, fx.Node) else word for word in node.args]
        slots = values.writer.step_with_results(len(examples), node.target.name, *operands, *node.target.settings)
        values.slots[node] = slots if isinstance(node.meta[VALUE], tuple) else slots[0]
    elif node.target in (PANELS, WINOGRAD_PANELS):
        operands = list(named_arguments(node.target, node.args, node.kwargs).values())
        values.slots[node] = values.writer.step(short_name(node.target), *(values[operand] for operand in operands))
    elif plainly or not (_write_own_step(node, values, examples) or write_without_numbers(node, values)):
        values.slots[node] = _write_torch_step(node, values, plainly)


def _write_own_step(node: fx.Node, values: Values, results: list[torch.Tensor]) -> bool:
    try:
        if way := WAYS.get(node.target):
            operands = [source.meta[VALUE] for source in node.all_input_nodes]
            if not all(is_plain(example, layouts.MOVABLE_DTYPES) for example in (*operands, *results)):
                return False
            values.slots[node] = way(Site(node, named_arguments(node.target, node.args, node.kwargs), values))
        else:
            values.fuse(node)
    except Unsupported:
        return False
    return True


def _write_torch_step(node: fx.Node, values: Values, plainly: bool) -> Any:
    sources = node.all_input_nodes
    operands = [values[source] for source in sources]
    for position, source in enumerate(() if plainly or layouts.takes_any_layout(node) else sources):
        example = source.meta[VALUE]
        if is_plain(example, layouts.MOVABLE_DTYPES) and example.ndim:
            step = "copy" if position == 0 and layouts.needs_own_memory(node) else "in_order"
            operands[position] = values.writer.step(step, operands[position], layouts.order_of(example))
    kwargs = {name: encode_argument(value, sources.index, str) for name, value in node.kwargs.items()}
    call = Node(operator_name(node.target), encode_argument(node.args, sources.index, str), kwargs)
    slots = iter(values.writer.torch_step(call, operands, len(list(flattened(node.meta[VALUE])))))

    def shaped_like(example: Any) -> Any:
        return list(map(shaped_like, example)) if isinstance(example, list | tuple) else next(slots)

    return shaped_like(node.meta[VALUE])


def _result(node: fx.Node, spec: TensorSpec, values: Values) -> Slot:
    """The library lays out what it can copy. Torch must do it for the rest, such as complex numbers."""
    slot: Slot = values[node]
    if is_plain(node.meta[VALUE], layouts.MOVABLE_DTYPES):
        return slot
    layout = [[{"size": one} if type(one) is not int else one for one in part] for part in (spec.shape, spec.strides)]
    options = {"dtype": {"torch": spec.dtype}, "device": {"device": "cpu"}}
    (empty,) = values.writer.torch_step(Node("aten.empty_strided.default", layout, options), [], 1)
    return values.writer.torch_step(Node("aten.copy.default", [{"value": 0}, {"value": 1}], {}), [empty, slot], 1)[0]
