"""Finds the operators that change a small part of a large buffer or input, and can do so where it lies."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from torch_modcache.passes.operators import is_view
from torch_modcache.plan.expressions import example
from torch_modcache.symbolic.traced import VALUE, Traced

aten = torch.ops.aten
# The `eager_reason` of a subgraph that has only such operators. Its graph is pure, as any other is.
WRITES_IN_PLACE = "it writes into a buffer where that lies"
# By the operator that writes a view back.
VIEWS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
# These take (self, dim, index, ...).
BY_ROWS = (aten.index_copy.default, aten.index_add.default, aten.index_fill.int_Scalar)
BY_ELEMENTS = (aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
_WRITES = (*VIEWS, *BY_ROWS, *BY_ELEMENTS, aten.index_put.default)
_SMALLEST_BYTES = 2**16  # a smaller buffer is copied sooner than two more subgraphs are called


def partial_writes(traced: Traced) -> set[fx.Node]:
    order = {node: position for position, node in enumerate(traced.graph.nodes)}
    results = {node for node, _ in traced.outputs}
    found: set[fx.Node] = set()
    for target, source in traced.updates:
        chain: list[Any] = [source]
        while chain[-1].target in _WRITES:
            chain.append(chain[-1].args[0])
        *writes, start = chain
        buffer = target.meta[VALUE]
        if start is not target or example(buffer.numel()) * buffer.element_size() < _SMALLEST_BYTES:
            continue
        # Nothing may want a value once it has been overwritten, or keep the buffer under another name.
        is_safe = all(order[reader] <= order[write] for write in writes for reader in _readers_of(write.args[0]))
        aliases = {alias for node in chain for alias in _views_of(node)} - {target}
        if is_safe and results.isdisjoint(aliases) and sum(other is source for _, other in traced.updates) == 1:
            found.update(node for write in writes for node in _with_inner_writes(write))
    return found


def _views_of(node: fx.Node) -> list[fx.Node]:
    views = [node]
    for view in views:
        views += [user for user in view.users if is_view(user)]
    return views


def _readers_of(node: fx.Node) -> Iterator[fx.Node]:
    return (user for view in _views_of(node) for user in view.users)


def _with_inner_writes(write: Any) -> Iterator[fx.Node]:
    """`buffer[0, 2:6] = x` writes into a view, and then writes that view back."""
    yield write
    inner = write.args[1]
    if write.target in VIEWS and inner.target in _WRITES and len(inner.users) == 1 and inner.next is write:
        view = inner.args[0]
        if view.target is VIEWS[write.target] and view.args == (write.args[0], *write.args[2:]):
            yield from _with_inner_writes(inner)
