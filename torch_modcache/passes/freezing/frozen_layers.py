"""The layers that freezing puts in place of several operators each. The rewritten graph calls them as it is traced."""

import dataclasses
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from torch_modcache.kernels.layers import Settings
from torch_modcache.kernels.operators import Activation
from torch_modcache.operators.quantizing import Weight
from torch_modcache.passes.freezing import torch_layers
from torch_modcache.passes.own_kernels import CpuKernels, as_kernels_take_it
from torch_modcache.plan.graph import Graph, Node


@cache
def widening() -> Any:
    """An operator that stands for the widening of a lowered weight, so that a layer can find what is behind it."""
    name = "modcache::modcache_widened"
    torch.library.define(name, "(str precision, Tensor numbers, Tensor? scales, ScalarType dtype) -> Tensor")
    torch.library.register_fake(name, lambda *parts: Weight(*parts[:3]).widened(parts[3]))
    return torch.ops.modcache.modcache_widened.default


def with_widening_marked(graph: Graph) -> Graph:
    nodes = list(graph.nodes)
    for precision, numbers, scales, widened in graph.lowered:
        if widened is not None:
            dtype = nodes[widened - len(graph.inputs)].kwargs.get("dtype", {"torch": "float32"})
            args = [precision, {"value": numbers}, None if scales is None else {"value": scales}, dtype]
            nodes[widened - len(graph.inputs)] = Node(str(widening()), args, {})
    return dataclasses.replace(graph, nodes=nodes)


@dataclass(eq=False)
class FrozenLayer:
    __name__ = "layer"  # fx asks each function for its name

    kernels: CpuKernels
    dtype: torch.dtype  # of its result in the plain model
    precision: str  # "float32" also stands for any other dtype that is left to torch
    is_ours: bool
    may_round: bool  # whether its activations may be bfloat16, because the user has lowered its precision
    activation: Activation = Activation.NONE
    keeps_bf16: bool = False  # True: only such layers read its result, so it is not widened

    def _settings(self, **others: Any) -> Settings:
        is_rough = self.may_round and self.activation is Activation.GELU
        activation = Activation.ROUGH_GELU if is_rough else self.activation
        return Settings(activation=activation, gives_bf16=self.keeps_bf16 or self.dtype is torch.bfloat16, **others)

    def _finished(self, result: torch.Tensor) -> torch.Tensor:
        return result if self.keeps_bf16 else result.to(self.dtype)


@dataclass(eq=False)
class Linear(FrozenLayer):
    """Several that read the same input, as those for query, key and value do, are one."""

    def __call__(self, x: torch.Tensor, weights: list[Any], biases: list[torch.Tensor]) -> Any:
        numbers, scales = zip(*weights, strict=True)
        weight, bias = Weight(self.precision, _joined(numbers), _joined(scales)), _joined(biases)
        if self.is_ours:
            result = self._finished(self.kernels.layers.linear(as_kernels_take_it(x), weight, bias, self._settings()))
        else:
            result = torch_layers.linear(
                x, weight, bias, has_int8_products=x.is_cuda or bool(self.kernels.instructions)
            )
        return result.split([len(one) for one in numbers], 1) if numbers[1:] else [result]


@dataclass(eq=False)
class Convolution(FrozenLayer):
    arguments: tuple[Any, ...] = ()  # of torch's operator, from the stride on
    added_padding: tuple[int, ...] = (0, 0, 0, 0)  # left, right, top and bottom, as in `pad`

    def __call__(self, x: torch.Tensor, stored: Any, bias: Any, norm: Any, residual: Any) -> torch.Tensor:
        weight = Weight(self.precision, *stored)
        if norm:
            weight, bias = _folded(weight, bias, *norm)
        if not self.is_ours:
            return torch_layers.convolution(x, weight, bias, *self.arguments)
        stride, padding, *_, groups = self.arguments
        x, residual, is_line = as_kernels_take_it(x), as_kernels_take_it(residual), x.ndim == 3
        down, above = (1, 0) if is_line else (stride[0], padding[0])
        if is_line:
            x, residual = x[:, :, None], None if residual is None else residual[:, :, None]
            weight = weight._replace(numbers=weight.numbers[:, :, None])
        left, right, top, bottom = self.added_padding
        settings = self._settings(
            stride=(down, stride[-1]), padding=(top + above, bottom + above, left + padding[-1], right + padding[-1])
        )
        if groups == 1:
            result = self.kernels.layers.convolution(x, weight, bias, settings, residual)
        else:
            result = self.kernels.layers.depthwise(x, weight.numbers, bias, settings, residual)
        return self._finished(result[:, :, 0] if is_line else result)


@dataclass(eq=False)
class Attention(FrozenLayer):
    def __call__(self, given: dict[str, Any]) -> Any:
        in_bf16 = self.may_round or self.dtype is torch.bfloat16
        return self._finished(self.kernels.attention(given, in_bf16, self._settings().gives_bf16)), None


def _joined(tensors: Any) -> Any:
    if not tensors or tensors[0] is None:
        return None
    return torch.cat(list(tensors)) if tensors[1:] else tensors[0]


def _folded(
    weight: Weight, bias: Any, gain: Any, shift: Any, mean: Any, variance: Any, epsilon: float
) -> tuple[Weight, Any]:
    """With the batch norm that follows the layer in them."""
    wide = torch.promote_types(variance.dtype, torch.float32)
    factors = (variance.to(wide) + epsilon).rsqrt() * (1 if gain is None else gain)
    bias = (-mean if bias is None else bias - mean) * factors + (0 if shift is None else shift)
    factors = factors.view(-1, *[1] * (weight.numbers.ndim - 1))
    if weight.scales is None:
        return weight._replace(numbers=(weight.numbers * factors).to(weight.numbers.dtype)), bias
    return weight._replace(scales=weight.scales * factors.float()), bias
