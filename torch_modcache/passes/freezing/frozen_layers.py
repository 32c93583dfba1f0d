"""The layers that freezing puts in place of several operators each.

The native runtime has a step for each. A compiler traces them, which gives torch's operators.
"""

import dataclasses
import enum
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.operators.quantizing import Weight
from torch_modcache.passes.freezing import torch_layers
from torch_modcache.plan.graph import Graph, Node


@cache
def widening() -> Any:
    """An operator that stands for the widening of a lowered weight, so that a layer can find what is behind it."""
    name = "modcache::modcache_widened"
    torch.library.define(name, "(str precision, Tensor numbers, Tensor? scales, ScalarType dtype) -> Tensor")
    torch.library.impl(name, "Meta", lambda *parts: Weight(*parts[:3]).widened(parts[3]))
    return torch.ops.modcache.modcache_widened.default


def with_widening_marked(graph: Graph) -> Graph:
    nodes = list(graph.nodes)
    for precision, numbers, scales, widened in graph.lowered:
        if widened is not None:
            dtype = nodes[widened - len(graph.inputs)].kwargs.get("dtype", {"torch": "float32"})
            args = [precision, {"value": numbers}, None if scales is None else {"value": scales}, dtype]
            nodes[widened - len(graph.inputs)] = Node(str(widening()), args, {})
    return dataclasses.replace(graph, nodes=nodes)


class Activation(enum.Enum):
    """Each value is its name in a program."""

    NONE = "none"
    RELU = "relu"
    RELU6 = "relu6"
    GELU = "gelu"
    GELU_BY_TANH = "gelu_by_tanh"
    SILU = "silu"
    HARDSWISH = "hardswish"


@dataclass(eq=False)
class FrozenLayer:
    __name__ = "layer"  # fx asks each function for its name

    dtype: torch.dtype  # of its result in the plain model
    precision: str  # "float32" also stands for any other dtype that is left to torch
    may_round: bool  # whether its activations may be bfloat16, because the user has lowered its precision
    activation: Activation = Activation.NONE
    keeps_bf16: bool = False  # True: only such layers read its result, so it is not widened

    @property
    def kept_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.keeps_bf16 else self.dtype


@dataclass(eq=False)
class Linear(FrozenLayer):
    """Several that read the same input, as those for query, key and value do, are one."""

    def __call__(self, x: torch.Tensor, weights: list[Any], biases: list[torch.Tensor]) -> Any:
        numbers, scales = zip(*weights, strict=True)
        result = torch_layers.linear(x, Weight(self.precision, joined(numbers), joined(scales)), joined(biases))
        return result.split([len(one) for one in numbers], 1) if numbers[1:] else [result]


@dataclass(eq=False)
class Convolution(FrozenLayer):
    arguments: tuple[Any, ...] = ()  # of torch's operator, from the stride on
    added_padding: tuple[int, ...] = (0, 0, 0, 0)  # left, right, top and bottom, as in `pad`
    has_live_weights: bool = False  # True: they are packed on each call

    def __call__(self, x: torch.Tensor, stored: Any, bias: Any, norm: Any, residual: None) -> torch.Tensor:
        weight = Weight(self.precision, *stored)
        if norm:
            weight, bias = folded(weight, bias, *norm)
        return torch_layers.convolution(x, weight, bias, *self.arguments)


@dataclass(eq=False)
class Attention(FrozenLayer):
    def __call__(self, given: dict[str, Any]) -> Any:
        return internals.cpu_attention(**given)


def joined(tensors: Any) -> Any:
    if not tensors or tensors[0] is None:
        return None
    return torch.cat(list(tensors)) if tensors[1:] else tensors[0]


def factors_and_shifts(
    bias: Any, gain: Any, shift: Any, mean: Any = None, variance: Any = None, epsilon: float = 0
) -> tuple[Any, Any]:
    """For each feature, what a batch norm multiplies by, and what it makes of the bias of the layer before it.

    Without statistics, it only has a gain and a shift.
    """
    if variance is None:
        factors = gain.flatten()
    else:
        factors = (variance.to(torch.promote_types(variance.dtype, torch.float32)) + epsilon).rsqrt()
        factors = factors if gain is None else factors * gain
        bias = -mean if bias is None else bias - mean
    if bias is None:
        return factors, None if shift is None else shift.flatten()
    return factors, bias * factors if shift is None else bias * factors + shift.flatten()


def folded(weight: Weight, bias: Any, *norm: Any) -> tuple[Weight, Any]:
    """With the batch norm that follows the layer in them."""
    factors, bias = factors_and_shifts(bias, *norm)
    factors = factors.view(-1, *[1] * (weight.numbers.ndim - 1))
    if weight.scales is None:
        return weight._replace(numbers=(weight.numbers * factors).to(weight.numbers.dtype)), bias
    return weight._replace(scales=weight.scales * factors.float()), bias
