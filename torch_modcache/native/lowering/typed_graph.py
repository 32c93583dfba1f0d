"""A graph in fx's form, in which each node has an example of its value without data."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.operators.families import aten_name
from torch_modcache.operators.recurrent_layers import RECURRENT_LAYERS, Layers
from torch_modcache.passes.freezing.constants import needed_nodes
from torch_modcache.passes.operands import CHECKED_OPERATORS
from torch_modcache.passes.operators import DIVISIONS
from torch_modcache.plan.expressions import SymbolicArgument, evaluate, renamed, symbols_in
from torch_modcache.plan.graph import Graph, decode_argument, find_operator, runnable
from torch_modcache.symbolic.symbols import SymbolicWorld
from torch_modcache.symbolic.traced import IS_SIZED_BY_CALL, VALUE


def typed_graph(graph: Graph, examples: Mapping[str, int], world: SymbolicWorld) -> fx.Graph:
    """It takes the graph's arguments. A size stays an expression, in a SymbolicArgument.

    Its output node has the results, and then the nodes that must run only because they can raise.
    """
    typed, names = fx.Graph(), symbol_names(graph)
    sizes = {names[name]: examples[name] for name in graph.symbols}
    if graph.symbols:
        typed.placeholder("sizes")
    values: list[fx.Node] = []
    for spec, example in zip(graph.inputs, graph.with_sizes(examples).inputs, strict=True):
        values.append(node := typed.placeholder(f"input{len(values)}"))
        node.meta[VALUE], node.meta[IS_SIZED_BY_CALL] = world.tensor(example), any(map(symbols_in, spec.shape))

    def decoded(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(decoded, argument))
        if isinstance(argument, dict) and "size" in argument:
            return SymbolicArgument(renamed(argument["size"], names))
        return decode_argument(argument, values, {})

    for old in graph.nodes:
        kwargs = {name: decoded(value) for name, value in old.kwargs.items()}
        values.append(add_node(typed, find_operator(runnable(old.operator)), decoded(old.args), kwargs, sizes))
    results = [values[value] for value in graph.outputs]
    output = typed.output(results)
    needed = set(needed_nodes(typed, ()))
    output.args = (results, [node for node in values if node not in needed and _checks_its_values(node)])
    return typed


def _checks_its_values(node: fx.Node) -> bool:
    """Whether it raises on an index that is out of range, an integer divisor of zero or an unfit matrix."""
    name = aten_name(node.target)
    if name in DIVISIONS:
        return not node.meta[VALUE].is_floating_point()
    return name in CHECKED_OPERATORS or "linalg" in name or "cholesky" in name


def symbol_names(graph: Graph) -> dict[str, str]:
    """A program knows its symbols by position."""
    return {name: f"s{position}" for position, name in enumerate(graph.symbols)}


def add_node(graph: fx.Graph, target: Any, args: Any, kwargs: Any, sizes: Mapping[str, int]) -> fx.Node:
    is_sized = False

    def example(argument: Any) -> Any:
        nonlocal is_sized
        if isinstance(argument, SymbolicArgument):
            is_sized = True
            return evaluate(argument.number, sizes)
        if isinstance(argument, fx.Node):
            is_sized |= argument.meta.get(IS_SIZED_BY_CALL, False)
            return argument.meta[VALUE]
        return list(map(example, argument)) if isinstance(argument, list | tuple) else argument

    if target in RECURRENT_LAYERS:  # torch's operator would unroll them, and fail on a packed sequence
        value = Layers.of(example(args)).empty_results()
    else:
        value = target(*example(args), **{name: example(argument) for name, argument in kwargs.items()})
    node = graph.create_node("call_function", target, tuple(args), kwargs, name="value")
    node.meta[VALUE], node.meta[IS_SIZED_BY_CALL] = value, is_sized
    return node


def recorded(function: Callable[..., Any], before: fx.Node, *args: Any) -> Any:
    """Calls the function with each node's example in its place, and adds its operators to the graph.

    The sizes that it passes to them become constants, so those must be of weights.
    """
    recorder = _Recorder(before.graph)
    examples = fx.node.map_arg(args, recorder.example_of)
    with before.graph.inserting_before(before), recorder:
        result = function(*examples)
    return fx.node.map_aggregate(result, recorder.node_of)


def used_items(node: fx.Node) -> dict[int, list[fx.Node]]:
    """Of an operator with several results: the nodes that take each one that is used."""
    items: dict[int, list[fx.Node]] = {}
    for user in node.users:
        assert user.target is operator.getitem and isinstance(user.args[1], int)
        if user.users:
            items.setdefault(user.args[1] % len(node.meta[VALUE]), []).append(user)
    return items


class _Recorder(internals.WithoutDynamo, internals.TorchDispatchMode):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self._graph = graph
        self._nodes: dict[int, fx.Node] = {}  # by the id of the example, which the node keeps alive

    def example_of(self, node: fx.Node) -> Any:
        self._nodes[id(node.meta[VALUE])] = node
        return node.meta[VALUE]

    def node_of(self, argument: Any) -> Any:
        return self._nodes[id(argument)] if isinstance(argument, torch.Tensor) else argument

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":  # a question about a tensor, such as its device
            return func(*args)
        given: Any = fx.node.map_aggregate((args, kwargs or {}), self.node_of)
        return self.example_of(add_node(self._graph, find_operator(runnable(str(func))), given[0], given[1], {}))
