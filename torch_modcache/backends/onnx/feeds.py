"""Makes the arrays that a model takes, and refuses values that the device would get wrong."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch

from torch_modcache.devices.device import Declined
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import Graph, decode_argument, find_operator, runnable
from torch_modcache.to_onnx.model import Dialect, Feed, Literal

_LARGEST_HALF = 65504


def value_of(number: int, graph: Graph, known: dict[int, Any], sizes: Mapping[str, int]) -> Any:
    """With torch's kernels. `known` has the inputs that it is made of, and gains what lies between."""
    if number not in known:
        node = graph.nodes[number - len(graph.inputs)]
        values: Any = {operand: value_of(operand, graph, known, sizes) for operand in node.operands()}
        kwargs = {name: decode_argument(value, values, sizes) for name, value in node.kwargs.items()}
        known[number] = find_operator(runnable(node.operator))(*decode_argument(node.args, values, sizes), **kwargs)
    return known[number]


def array_of(feed: Feed, tensor: torch.Tensor, dialect: Dialect, is_weight: bool = False) -> numpy.ndarray:
    if not tensor.numel():
        raise Declined("a tensor is empty")
    # A copy, since NumPy's view of a weight would count as a write.
    numbers = torch.atleast_1d(tensor.detach()).to(
        "cpu", torch.float32, copy=True, memory_format=torch.contiguous_format
    )
    low, high = map(float, torch.aminmax(numbers))
    if feed.is_mask and low < -dialect.largest:
        numbers, low = numbers.masked_fill_(numbers < -dialect.largest, dialect.masked), 0
    largest = max(dialect.largest, _LARGEST_HALF) if is_weight else dialect.largest
    if not (max(-low, high) <= largest or (feed.is_variance and high < torch.inf)):
        raise Declined(f"{'a weight' if is_weight else 'an input'} is not finite, or is beyond the device's range")
    if not (is_weight or feed.is_mask) and 0 < max(-low, high) < dialect.smallest:
        raise Declined("an input is too small for the device's precision")
    return numbers.numpy()


def array_of_literal(literal: Literal, sizes: Mapping[str, int], dialect: Dialect) -> numpy.ndarray:
    numbers = [evaluate(number, sizes) for number in literal.numbers]
    if literal.kind == "integers":
        return numpy.array(numbers, numpy.int64)
    if literal.kind == "causal":
        return numpy.triu(numpy.full(numbers, dialect.masked, numpy.float32), 1)
    if not (abs(numbers[0]) <= dialect.largest or numbers == [dialect.masked]):
        raise Declined("a number that follows from the sizes is beyond the device's range")
    return numpy.array(numbers[0] if literal.kind == "scalar" else numbers, numpy.float32)
