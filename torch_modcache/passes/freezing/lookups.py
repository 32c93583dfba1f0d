"""Rounds only the rows that a lowered embedding looks up, so that no rounded table is kept beside the model's own."""

from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten
# How `operators/quantizing.py` makes the numbers from the table and each row's scale. All work element by element.
_ROUNDING = (internals.to_copy, aten.round.default, aten.div.Tensor)


def round_after_lookups(graph: fx.Graph) -> None:
    for lookup in graph.find_nodes(op="call_function", target=aten.embedding.default):
        numbers: Any = lookup.args[0]
        table = numbers
        while table.target in _ROUNDING:
            table = table.args[0]
        # A packed model has only the numbers, and a table that is computed would be the larger one to keep.
        if table.op == "placeholder" and table is not numbers and numbers.meta[VALUE].dtype is torch.int8:
            with graph.inserting_before(lookup):
                lookup.replace_all_uses_with(_rows_of(numbers, lookup))


def _rows_of(table: Any, lookup: Any) -> fx.Node:
    rows, _ = table.meta[VALUE].shape
    operands = [one.meta[VALUE] for one in table.all_input_nodes]
    if table.target in _ROUNDING and all(one.ndim == 2 and len(one) == rows for one in operands):
        target, args, kwargs = table.target, fx.map_arg(table.args, lambda one: _rows_of(one, lookup)), table.kwargs
    else:
        target, args, kwargs = lookup.target, (table, *lookup.args[1:]), lookup.kwargs
    node: fx.Node = lookup.graph.call_function(target, args, kwargs)
    node.meta.update(lookup.meta)
    node.meta[VALUE] = target(*fx.map_arg(args, lambda one: one.meta[VALUE]), **kwargs)
    return node
