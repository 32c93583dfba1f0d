"""Shows from a plan's graphs that each row of its results depends on that row of its inputs alone.

No trial could show that: two callers may send the same row, and a maximum over the batch may matter only rarely.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache.checking.row_rules import (
    FILLING,
    ON_NUMBERS_OF_ROWS,
    ROWS,
    RULES,
    Mixes,
    Operand,
    Rows,
    Step,
    is_pointwise,
    pointwise,
)
from torch_modcache.operators.families import aten_name
from torch_modcache.passes.operators import named_arguments
from torch_modcache.plan.expressions import Expression, SymbolicArgument, evaluate, symbols_in
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.plan import Plan
from torch_modcache.symbolic.shapes import shapes_as_in_eager
from torch_modcache.symbolic.symbols import SymbolicWorld, tracing_lock
from torch_modcache.symbolic.traced import IS_SIZED_BY_CALL, VALUE

REVISION = 2  # raise it when a rule changes, since packed models store what the rules have shown
_FOR_A_SHAPE = ("size", "shape", "sizes", "repeats", "start", "end", "N")


class Independence(NamedTuple):
    obstacle: str | None  # to running the rows of several callers together
    measures_its_length: bool = False  # as dynamic rope scaling does, so that padding would change the result
    revision: int = REVISION


def independence_of(plan: Plan, batched: Sequence[int]) -> Independence:
    """The inputs at the positions `batched` have the batch first, and the others are the same for every row."""
    follower = _Follower(plan)
    try:
        follower.follow_plan(batched)
    except Mixes as mixes:
        return Independence(str(mixes))
    except Exception as error:  # nothing has been shown, which costs only speed
        return Independence(f"its graphs could not be followed ({type(error).__name__})")
    return Independence(None, follower.measures_its_length)


class _Follower:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._known = plan, dict[Any, list[Rows | None]]()
        self.measures_its_length = False

    def follow_plan(self, batched: Sequence[int]) -> None:
        plan = self._plan
        firsts = [plan.inputs[position].shape[:1] for position in batched]
        if not firsts or not all(first and isinstance(first[0], str) for first in firsts):
            raise Mixes("its batch size is fixed")
        self._batch_symbols = {first[0] for first in firsts}
        later = (symbols_in(size) for spec in plan.inputs for size in spec.shape[1:])
        if plan.updates or plan.random or not self._batch_symbols.isdisjoint(set().union(*later)):
            raise Mixes("it has state, draws random numbers, or uses the batch size for more than its rows")
        self._sizes = self._sizes_with_a_telling_batch()
        values: dict[int, Rows | None] = dict.fromkeys(batched, Rows(0))
        for subgraph in plan.subgraphs:
            given = tuple(map(values.get, subgraph.reads))
            if (key := (subgraph.graph, given, *subgraph.symbols)) not in self._known:
                self._known[key] = self._follow_graph(plan.graphs[subgraph.graph], subgraph.symbols, given)
            values.update(zip(subgraph.writes, self._known[key], strict=True))
        passed_on = set(range(len(plan.inputs))) - set(batched)
        for value, view in (output for output in plan.outputs if output.value not in passed_on):
            if values.get(value) != Rows(0) or (view and not self._keeps_rows(value, view)):
                raise Mixes("one of its results does not have the batch first")

    def _sizes_with_a_telling_batch(self) -> dict[str, int]:
        sizes = self._plan.examples | dict.fromkeys(self._batch_symbols, ROWS)
        if any(size % ROWS == 0 for name, size in sizes.items() if name not in self._batch_symbols):
            raise Mixes("it was traced at a size that hides the batch")
        return sizes

    def _keeps_rows(self, value: int, view: list[Any]) -> bool:
        """Whether each row of a view lies within that row of its base."""
        specs = dict(enumerate(self._plan.inputs))
        for subgraph in self._plan.subgraphs:
            specs.update(zip(subgraph.writes, self._plan.written_specs(subgraph), strict=True))
        shape, strides = ([evaluate(number, self._sizes) for number in part] for part in view[:2])
        row_stride = evaluate(specs[value].strides[0], self._sizes)
        last = evaluate(view[2], self._sizes) + sum((n - 1) * by for n, by in zip(shape[1:], strides[1:], strict=True))
        return shape[:1] == [ROWS] and strides[0] == row_stride > last

    def _follow_graph(self, graph: Graph, symbols: list[str], given: tuple[Rows | None, ...]) -> list[Rows | None]:
        own = dict(zip(graph.symbols, symbols, strict=True))
        typed = _with_shapes(graph, {name: self._sizes[symbol] for name, symbol in own.items()})
        batch = {f"s{position}" for position, symbol in enumerate(symbols) if symbol in self._batch_symbols}
        rows = dict(zip(typed.find_nodes(op="placeholder")[bool(symbols) :], given, strict=True))
        for node in typed.nodes:
            if node.target is operator.getitem:
                rows[node] = rows[node.args[0]]
            elif node.op == "call_function":
                try:
                    rows[node] = self._follow_node(node, rows, batch)
                except Mixes:
                    raise Mixes(f"{node.target} may mix the rows") from None
        results: Any = typed.output_node().args[0]
        return [rows[node] for node in results]

    def _follow_node(self, node: Any, rows: dict[fx.Node, Rows | None], batch: set[str]) -> Rows | None:
        name, sources = aten_name(node.target), node.all_input_nodes
        arguments = named_arguments(node.target, node.args, node.kwargs) if name else {"": [node.args, node.kwargs]}
        sizes = {key: set().union(*map(symbols_in, _sizes_among(value))) for key, value in arguments.items()}
        as_numbers = set().union(*(symbols for key, symbols in sizes.items() if key not in _FOR_A_SHAPE))
        self.measures_its_length |= bool(as_numbers) or _reduces_sizes_alone(node, rows)
        of_the_batch = [size for size in _sizes_among(list(arguments.values())) if symbols_in(size) & batch]
        takes_the_batch_size = bool(of_the_batch)
        if not (takes_the_batch_size or any(rows[source] for source in sources)):
            return None
        rule = pointwise if name and is_pointwise(node.target) else RULES.get(name)
        has_numbers = any(one and one.are_numbers for one in map(rows.get, sources))
        only_arranges = name in ON_NUMBERS_OF_ROWS | FILLING
        if rule is None or as_numbers & batch or not all(_is_a_product(size, batch) for size in of_the_batch):
            raise Mixes
        if (has_numbers or (takes_the_batch_size and name != "native_group_norm")) and not only_arranges:
            raise Mixes
        operands: list[Operand] = []

        def operand_of(source: fx.Node) -> Any:
            operands.append(Operand(_shape_of(source), rows[source]))
            return operands[-1]

        given = {key: _plain(fx.node.map_arg(value, operand_of), batch) for key, value in arguments.items()}
        found = rule(Step(given, operands, shape := _shape_of(node), takes_the_batch_size))
        # The batch size is in one dimension, and nowhere else.
        batched = [dim for dim, size in enumerate(shape) if size and size % ROWS == 0]
        if not found and not (batched or takes_the_batch_size):
            return None
        if not found or batched != [found.dim] or shape[found.dim] % (found.inner * ROWS):
            raise Mixes
        return found


def _with_shapes(graph: Graph, sizes: dict[str, int]) -> fx.Graph:
    """Its symbols are named by position."""
    from torch_modcache.native.lowering.typed_graph import typed_graph  # which a warm start does not need

    with tracing_lock, torch.inference_mode(False), torch.no_grad(), shapes_as_in_eager():
        world = SymbolicWorld({})
        with world.mode:
            return typed_graph(graph, sizes, world)


def _shape_of(node: fx.Node) -> tuple[int, ...]:
    value = node.meta[VALUE]
    return tuple((value[0] if isinstance(value, list | tuple) else value).shape)


def _sizes_among(argument: Any) -> list[Expression]:
    items: list[Any] = []
    fx.node.map_aggregate(argument, items.append)
    return [item.number for item in items if isinstance(item, SymbolicArgument)]


def _is_a_product(size: Expression, batch: set[str]) -> bool:
    """Any other use of the batch size might not show in a shape, as with `min(batch, 4)`."""
    if not (isinstance(size, list) and symbols_in(size) & batch):
        return True
    return size[0] == "*" and all(_is_a_product(factor, batch) for factor in size[1:])


def _plain(argument: Any, batch: set[str]) -> Any:
    if isinstance(argument, SymbolicArgument):
        return ROWS if isinstance(argument.number, str) and argument.number in batch else argument
    return list(argument) if isinstance(argument, list) else argument


def _reduces_sizes_alone(node: fx.Node, rows: dict[fx.Node, Rows | None]) -> bool:
    """Such as the largest position."""
    value, sources = node.meta[VALUE], node.all_input_nodes
    is_one_number = isinstance(value, torch.Tensor) and value.numel() == 1 and aten_name(node.target) not in FILLING
    return is_one_number and any(not rows[one] and one.meta.get(IS_SIZED_BY_CALL) for one in sources)
