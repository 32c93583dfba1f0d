"""The way from a graph to a model, and the same test for a single operator, which placement asks."""

import json
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.errors import CompileError
from torch_modcache.operators.families import aten_name
from torch_modcache.passes.arithmetic import is_product
from torch_modcache.passes.operators import named_arguments
from torch_modcache.plan.expressions import Expression, SymbolicArgument, example, from_number
from torch_modcache.plan.graph import GETITEM, Graph, decode_argument, find_operator, runnable
from torch_modcache.symbolic.shapes import shapes_as_in_eager
from torch_modcache.symbolic.symbols import SymbolicWorld, tracing_lock
from torch_modcache.symbolic.traced import VALUE
from torch_modcache.to_onnx import formulas, layers, moves  # noqa: F401 - they fill the table
from torch_modcache.to_onnx.model import Dialect, Feed, Model
from torch_modcache.to_onnx.ranges import add_ranges, masks_among
from torch_modcache.to_onnx.writer import MOVES, TRANSLATIONS, Unsupported, Value, Varying, Writer, require

# The narrower floats are computed in the device's own precision. Devices would cut integers short, and check no index.
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _described(item: Any, name: str = "") -> Any:
    if isinstance(item, torch.Tensor):
        return Value(tuple(item.shape), item.dtype, name)
    if isinstance(item, list | tuple):
        return [_described(part, name) for part in item]
    return item.number if isinstance(item, SymbolicArgument) else item


def _values_in(item: Any) -> list[Value]:
    if isinstance(item, list | tuple):
        return [value for part in item for value in _values_in(part)]
    return [item] if isinstance(item, Value) else []


def _is_float(argument: Any) -> bool:
    return isinstance(argument, float) or (isinstance(argument, dict) and "float" in argument)


def _translated(writer: Writer, target: Any, args: Any, kwargs: Any, result: Any, used: Collection[int]) -> Any:
    """Returns the result with its name. Of several results, those at the positions `used` are needed."""
    name = aten_name(target)
    translation = TRANSLATIONS.get(str(target).removeprefix("aten.")) or TRANSLATIONS.get(name)
    if not (name and translation):
        raise Unsupported
    given, results = named_arguments(target, args, kwargs), result if isinstance(result, list) else [result]
    needed = [results[position] for position in used] if isinstance(result, list) else results
    dtypes = (*_FLOATS, torch.bool)
    require(all(one.dtype in (dtypes if translation in MOVES else _FLOATS) and not one.is_empty for one in needed))
    operands = _values_in(list(given.values()))
    require(all(one.dtype in dtypes and one.rank <= writer.dialect.highest_rank for one in (*operands, *needed)))
    names = translation(writer, {**given, "operator": name}, result)
    if not isinstance(result, list):
        return Value(result.shape, result.dtype, names)
    require(all(names[position] for position in used))
    return [own and Value(one.shape, one.dtype, own) for one, own in zip(results, names, strict=True)]


def _at_example_sizes(item: Any) -> Any:
    if isinstance(item, Value):
        return Value(tuple(map(_at_example_sizes, item.shape)), item.dtype, "operand")
    if isinstance(item, list):
        return list(map(_at_example_sizes, item))
    return Varying(example(item)) if isinstance(item, torch.SymInt) else example(item)


def supports(dialect: Dialect, node: fx.Node) -> bool:
    """It looks at the example's sizes, so that the plan gets no condition."""

    def plain(item: Any) -> Any:
        return _at_example_sizes(_described(fx.node.map_arg(item, lambda source: source.meta[VALUE])))

    if (tensors := _values_in(plain([node, *node.all_input_nodes]))) and all(one.is_empty for one in tensors):
        return True  # as with a new key/value cache. Torch makes it, and its readers leave it out.
    used: Any = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
    kwargs = {name: plain(item) for name, item in node.kwargs.items()}
    try:
        _translated(Writer(dialect, example), node.target, plain(node.args), kwargs, plain(node), used)
    except Unsupported:
        return False
    return True


class _Translator:
    def __init__(self, graph: Graph, dialect: Dialect, world: SymbolicWorld) -> None:
        self._graph, self._dialect, self._world, self._first = graph, dialect, world, len(graph.inputs)
        tensors: list[Any] = list(map(world.tensor, graph.inputs))
        for node in graph.nodes:
            args, kwargs = self._arguments(len(tensors), tensors)
            tensors.append(find_operator(runnable(node.operator))(*args, **kwargs))
        # Each has the name that it would have as a feed.
        self._values = [_described(tensor, f"x{number}") for number, tensor in enumerate(tensors)]
        self._needed = self._with_ancestors(graph.outputs)
        self._writer = Writer(dialect, self._expression_of)

    def model(self) -> Model:
        graph, writer, values, supplied = self._graph, self._writer, self._values, self._supplied_by_torch()
        for number in sorted(self._needed - supplied):
            values[number] = self._on(number, values, writer)
        made = {number: values[number] for number in graph.outputs if number not in supplied}
        # An output needs a name of its own, also if it is an input or another output.
        copies = {number: writer.add("Identity", value) for number, value in made.items()}
        masks = masks_among(writer.nodes, copies.values())
        if any(one.numbers == [self._dialect.masked] and one.name not in masks for one in writer.literals):
            raise CompileError("it makes a mask whose values are beyond the device's range, and passes that on")
        needed = _values_in([values[number] for number in sorted(self._needed)])
        highest_rank = max((value.rank for value in needed), default=0)
        ranges = add_ranges(writer, [value.name for value in made.values()], masks, highest_rank)
        read = {name for node in writer.nodes for name in node.inputs}
        variances = {node.inputs[4] for node in writer.nodes if node.operator == "BatchNormalization"}
        feeds = [
            self._feed(number, name)._replace(is_mask=name in masks, is_variance=name in variances)
            for number in sorted(supplied)
            if (name := f"x{number}") in read
        ]
        named = {value.name: value for value in needed}
        named |= {copies[number]: value for number, value in made.items()}
        shapes = {name: list(map(self._expression_of, value.shape)) or [1] for name, value in named.items()}
        literals = [literal for literal in writer.literals if literal.name in read]
        return Model(writer.nodes, literals, feeds, list(map(copies.get, graph.outputs)), shapes, ranges)

    def _supplied_by_torch(self) -> set[int]:
        """Placement leaves a few such nodes in a subgraph: views of integers, and the rounding of lowered weights."""
        examples = list(map(_at_example_sizes, self._values))
        nodes = [number for number in sorted(self._needed) if number >= self._first]
        lacking = [number for number in nodes if not self._can_run(number, examples)]
        supplied = self._with_ancestors([*lacking, *filter(self._is_torchs_result, self._graph.outputs)])
        supplied |= set(range(self._first))
        for number in nodes:
            node = self._node(number)
            if node.operator == GETITEM and node.operands()[0] in supplied:
                supplied.add(number)
            elif number in supplied and is_product(node.operator):
                raise CompileError(f"the device lacks {self._node(lacking[-1]).operator}, in the form that is needed")
        return supplied

    def _is_torchs_result(self, number: int) -> bool:
        """A constant or a mask, either of which may lie outside the device's range."""
        parts = self._with_ancestors([number])
        nodes = [self._node(part) for part in parts if part >= self._first]
        if any(is_product(node.operator) for node in nodes):
            return False
        numbers = [decode_argument(item, [], {}) for node in nodes for item in node.args if _is_float(item)]
        return len(nodes) == len(parts) or min(numbers, default=0) < -self._dialect.largest

    def _can_run(self, number: int, examples: list[Any]) -> bool:
        try:
            self._on(number, examples, Writer(self._dialect, example), example)
        except Unsupported:
            return False
        return True

    def _on(
        self, number: int, values: list[Any], writer: Writer, size: Callable[[Any], Any] = lambda same: same
    ) -> Any:
        node, (args, kwargs) = self._node(number), self._arguments(number, values, size)
        if node.operator == GETITEM:
            return args[0][args[1]]
        readers = (self._node(later) for later in self._needed if later > number)
        used = [one.args[1] for one in readers if one.operator == GETITEM and one.operands() == [number]]
        return _translated(writer, find_operator(node.operator), args, kwargs, values[number], used)

    def _arguments(self, number: int, values: list[Any], size: Callable[[Any], Any] = lambda same: same) -> Any:
        node, sizes = self._node(number), {name: size(value) for name, value in self._world.sizes.items()}
        kwargs = {name: decode_argument(value, values, sizes) for name, value in node.kwargs.items()}
        return decode_argument(node.args, values, sizes), kwargs

    def _feed(self, number: int, name: str) -> Feed:
        parts = self._with_ancestors([number])
        is_sized = any('"size"' in json.dumps(self._node(part)) for part in parts if part >= self._first)
        return Feed(name, number, sorted(part for part in parts if part < self._first), is_sized)

    def _with_ancestors(self, numbers: Collection[int]) -> set[int]:
        found = set(numbers)
        for number in reversed(range(self._first, max(found, default=0) + 1)):
            if number in found:
                found.update(self._node(number).operands())
        return found

    def _node(self, number: int) -> Any:
        return self._graph.nodes[number - self._first]

    def _expression_of(self, number: Any) -> Expression:
        return from_number(number, self._world.name_of)


def translate(graph: Graph, examples: Mapping[str, int], dialect: Dialect) -> tuple[Model, list[Expression]]:
    """Also returns what the model assumes of the sizes."""
    with tracing_lock, torch.inference_mode(False), torch.no_grad(), shapes_as_in_eager():
        world = SymbolicWorld(examples)
        with world.any_convolution_kernel(), world.mode, internals.enable_python_dispatcher():
            translator = _Translator(graph, dialect, world)
        try:
            return translator.model(), world.conditions()
        except Unsupported:
            raise CompileError("one of its operators has a setting that follows the sizes") from None
