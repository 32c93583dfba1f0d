"""Finds the results that are an input with further rows, as in a key/value cache, so that a plan makes only those."""

import dataclasses
from typing import Any

import torch
from torch import fx

from torch_modcache.plan.expressions import Expression, from_number, symbols_in
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Append, Plan
from torch_modcache.symbolic.traced import VALUE, Traced

aten = torch.ops.aten
_TO_THE_END = 2**62


def with_appends(traced: Traced) -> tuple[Traced, list[Append]]:
    """Such an input gets its growing dimension outermost, so that its strides stay the same as it grows."""
    if traced.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        return traced, []
    outputs, specs, appends = list(traced.outputs), list(traced.input_specs), []
    exposed = {node for node, _ in outputs} | {node for update in traced.updates for node in update}
    for position, source in enumerate(traced.inputs):
        joined: Any = next(iter(source.users), None)
        if len(source.users) != 1 or source in exposed or (dim := _growing_dimension(source, joined)) is None:
            continue
        tails = _tails_of(joined, dim)
        returned = [number for number, (node, _) in enumerate(outputs) if node in tails]
        if len(returned) != 1 or (tail := _tail_behind(*outputs[returned[0]], tails)) is None:
            continue
        outputs[returned[0]] = _copy_of_rows(traced, joined), None
        appends.append(Append(returned[0], position, dim, from_number(tail.shape[dim], traced.world.name_of)))
        specs[position] = _with_outermost(specs[position], dim)
        source.meta[VALUE] = traced.world.tensor(_with_outermost(_spec_of(source, traced), dim))
        for node in reversed(tails):
            if not node.users:
                traced.graph.erase_node(node)
    return dataclasses.replace(traced, outputs=outputs, input_specs=specs), appends


def plan_with(plan: Plan, appends: list[Append]) -> Plan:
    """A symbol that stood for a stride of a growing input stands for nothing now."""
    known = {number for spec in plan.inputs for number in (*spec.shape, *spec.strides) if isinstance(number, str)}
    examples = {name: size for name, size in plan.examples.items() if name in known}
    conditions = [condition for condition in plan.conditions if symbols_in(condition) <= known]
    return dataclasses.replace(plan, appends=tuple(appends), examples=examples, conditions=conditions)


def _growing_dimension(source: fx.Node, joined: Any) -> int | None:
    if joined.target is not aten.cat.default or len(joined.args) < 2 or len(joined.args[0]) != 2:
        return None
    (first, rows), old = joined.args[0], source.meta[VALUE]
    is_alike = (rows.meta[VALUE].dtype, rows.meta[VALUE].ndim) == (old.dtype, old.ndim)
    dim: int = joined.args[1] % max(old.ndim, 1)
    return dim if first is source is not rows and is_alike and 0 < dim < old.ndim - 1 else None


def _tails_of(joined: fx.Node, dim: int) -> list[fx.Node]:
    """The node, and its views that leave out only the first rows, as a sliding window does."""
    tails: list[Any] = [joined]
    for tail in tails:
        for user in tail.users:
            if user.target is aten.slice.Tensor and len(user.args) == 4:
                _, along, start, stop = user.args
                if type(stop) is int and stop >= _TO_THE_END and (start == 0 or along % tail.meta[VALUE].ndim == dim):
                    tails.append(user)
            elif user.target is aten.alias.default:
                tails.append(user)
    return tails


def _tail_behind(node: fx.Node, view: Any, tails: list[fx.Node]) -> torch.Tensor | None:
    values = [node.meta[VALUE]] if view is None else [tail.meta[VALUE] for tail in tails]
    layouts = ((one, (one.shape, one.stride(), one.storage_offset())) for one in values)
    return next((one for one, layout in layouts if view is None or str(layout) == str(view)), None)


def _copy_of_rows(traced: Traced, joined: Any) -> fx.Node:
    rows = joined.args[0][1]
    with traced.graph.inserting_before(joined):
        copy = traced.graph.call_function(aten.clone.default, (rows,), {"memory_format": torch.contiguous_format})
    with traced.world.mode:
        copy.meta = {**joined.meta, VALUE: rows.meta[VALUE].new_empty(rows.meta[VALUE].shape)}
    joined.replace_input_with(rows, copy)
    return copy


def _spec_of(node: fx.Node, traced: Traced) -> TensorSpec:
    return TensorSpec.of(node.meta[VALUE], traced.world.name_of)


def _with_outermost(spec: TensorSpec, dim: int) -> TensorSpec:
    strides: list[Expression] = [1] * len(spec.shape)
    stride: Expression = 1
    for inner in [*(other for other in reversed(range(len(spec.shape))) if other != dim), dim]:
        strides[inner], size = stride, spec.shape[inner]
        stride = stride * size if type(stride) is type(size) is int else ["*", stride, size]
    return spec._replace(strides=strides)
