"""Decides which products, convolutions and attentions of a graph go to our own kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.kernels.instructions import Instructions
from torch_modcache.kernels.layers import Layers, Settings
from torch_modcache.kernels.operators import LINEAR
from torch_modcache.operators.quantizing import Weight
from torch_modcache.operators.recurrent_layers import RECURRENT_LAYERS, as_recurrence
from torch_modcache.operators.recurrent_layers import Layers as RecurrentLayers
from torch_modcache.passes.attention_operands import AttentionOperands
from torch_modcache.passes.operators import named_arguments
from torch_modcache.plan.expressions import example
from torch_modcache.plan.graph import GETITEM, Graph

aten = torch.ops.aten
# Up to here torch's libraries spend much of a product on copying the weights, so no timing is needed.
_FEW_ROWS = {torch.float32: 128, torch.bfloat16: 16, torch.float16: 16}
_ROWS_THAT_PAY_FOR_PACKING = 128
_SQUARES_THAT_PAY_FOR_TRANSFORMING = 96
# With fewer, attention is too small a part of a call to be worth building a kernel for.
_FEWEST_QUERIES, _FEWEST_QUERIES_IF_FROZEN = 96, 16
_MOST_QUERIES_OF_DECODING = 4


class CpuKernels:
    def __init__(
        self, instructions: Instructions | None, graph: Graph, is_frozen: bool, wins: Callable[[str], bool]
    ) -> None:
        """Without `instructions`, everything is left to torch. `wins` says if our kernel is the faster in a contest."""
        self.instructions, self.wins = instructions, wins
        self._fewest_queries = _FEWEST_QUERIES_IF_FROZEN if is_frozen else _FEWEST_QUERIES
        self._saves_attention = _saves_attention(graph)
        self._operands = AttentionOperands()

    @property
    def layers(self) -> Layers:
        assert self.instructions
        return Layers(self.instructions)

    def serve(self, weight: torch.Tensor) -> bool:
        return bool(self.instructions and weight.is_cpu and weight.dtype in LINEAR and example(weight.numel()))

    def serve_convolution(
        self, weight: torch.Tensor, stride: Any, padding: Any, dilation: Any, transposed: bool
    ) -> bool:
        is_plain = weight.ndim in (3, 4) and set(dilation) == {1} and not transposed
        return is_plain and all(type(n) is int for n in (*stride, *padding, *weight.shape)) and self.serve(weight)

    def serve_attention(self, given: dict[str, Any]) -> bool:
        query, key = given["query"], given["key"]
        # A prompt can have any length, however short the first one is.
        is_prompt = type(query.shape[2]) is not int and (given["is_causal"] or query.shape[1] != key.shape[1])
        is_long = is_prompt or example(query.shape[2]) >= self._fewest_queries
        contest = f"attention {torch.bfloat16 if key.dtype is torch.bfloat16 else torch.float32}"
        return self._can_attend(given) and is_long and self.wins(contest)

    def _can_attend(self, given: dict[str, Any]) -> bool:
        query = given["query"]
        if self._saves_attention or given["dropout_p"] or not (self.serve(query) and self.serve(given["key"])):
            return False
        return type(query.shape[3]) is int and isinstance(given["scale"], float | None)

    def _attention_if_served(self, given: dict[str, Any]) -> torch.Tensor | None:
        query = given["query"]
        has_few_queries = type(query.shape[2]) is int and query.shape[2] <= _MOST_QUERIES_OF_DECODING
        if has_few_queries and not given["is_causal"] and self._can_attend(given):
            keys, values = self._operands.in_parts(given["key"], given["value"])
            return self.layers.decoding_attention(query, keys, values, given["attn_mask"], _scale_of(given))
        if self.serve_attention(given):
            is_bf16 = query.dtype is torch.bfloat16
            return self.attention(given, is_bf16, is_bf16).to(query.dtype)
        return None

    def attention(self, given: dict[str, Any], in_bf16: bool, gives_bf16: bool) -> torch.Tensor:
        key, value = self._operands.without_repeats(given["key"], given["value"])
        *operands, mask = map(as_kernels_take_it, (given["query"], key, value, given["attn_mask"]))
        return self.layers.attention(operands, mask, _scale_of(given), given["is_causal"], in_bf16, gives_bf16)

    def call(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls the operator, or our kernel where that is faster though the weights may change."""
        if operator is internals.cpu_attention:
            attended = self._attention_if_served(named_arguments(operator, args, kwargs))
            if attended is not None:
                return attended, None
        ways: dict[Any, Callable[..., Any]] = {
            aten.mm.default: lambda x, other: self._product(None, x, other),
            aten.addmm.default: self._product,
            aten.convolution.default: self._convolution,
            aten.convolution_backward.default: self._convolution_backward,
        }
        result = ways[operator](*args) if operator in ways and not kwargs else None
        if result is None:
            result = operator(*_in_one_layout(operator, args), **kwargs)
            self._operands.note(operator, args, result)
        return result

    def _product(self, bias: torch.Tensor | None, x: torch.Tensor, other: torch.Tensor) -> Any:
        weight, rows, features = other.t(), example(x.shape[0]), other.shape[1]
        if not self.serve(weight) or (bias is not None and list(map(example, bias.shape)) != [example(features)]):
            return None
        bias = None if bias is None else bias.expand(features)
        is_linear = list(map(example, weight.stride())) == [example(weight.shape[1]), 1]
        if is_linear and (rows <= _FEW_ROWS[weight.dtype] or self.wins(f"live {weight.dtype}")):
            return self.layers.live_linear(x, weight, bias)
        can_pack = weight.dtype is torch.float32 and type(features) is int and rows >= _ROWS_THAT_PAY_FOR_PACKING
        if can_pack and self.wins("packed float32"):
            return self.layers.linear(x, Weight("float32", weight), bias, Settings())
        return None

    def _convolution(
        self, x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any, padding: Any, *rest: Any
    ) -> Any:
        dilation, transposed, _, groups = rest
        if not self._packing_pays(x, weight, groups, stride, padding, dilation, transposed):
            return None
        return self._convolve(x, weight, bias, stride, padding)

    def _convolution_backward(self, tangent: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
        """With stride 1, the input's gradient is a convolution with the weight turned round."""
        _, stride, padding, dilation, transposed, _, groups, wanted = rest
        if not (wanted[0] and self._packing_pays(x, weight, groups, stride, padding, dilation, transposed)):
            return None
        margins = [weight.shape[2] - 1 - padding[0], weight.shape[3] - 1 - padding[-1]]
        if set(stride) != {1} or min(margins) < 0:
            return None
        others = [None] * 3
        if any(wanted[1:]):
            others = aten.convolution_backward(tangent, x, weight, *rest[:-1], [False, *wanted[1:]])
        return self._convolve(tangent, weight.transpose(0, 1).flip(2, 3), None, stride, margins), *others[1:]

    def _packing_pays(self, x: torch.Tensor, weight: torch.Tensor, groups: int, *settings: Any) -> bool:
        """Only for an image that is channels-last already, and large enough."""
        if not (
            weight.ndim == 4
            and weight.dtype is torch.float32
            and groups == 1
            and self.serve_convolution(weight, *settings)
        ):
            return False
        channels = example(x.shape[1])
        is_large = example(x.numel()) // channels >= _ROWS_THAT_PAY_FOR_PACKING
        return channels > 1 and example(x.stride(1)) == 1 and is_large and self.wins("convolution")

    def _convolve(self, x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any, padding: Any) -> torch.Tensor:
        settings = Settings((stride[0], stride[-1]), (padding[0], padding[0], padding[-1], padding[-1]))
        return self.layers.convolution(
            x, Weight("float32", weight), bias, settings, None, _SQUARES_THAT_PAY_FOR_TRANSFORMING
        )


def _scale_of(given: dict[str, Any]) -> float:
    scale: float | None = given["scale"]
    return 1 / math.sqrt(given["query"].shape[3]) if scale is None else scale


def as_kernels_take_it(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.dtype is torch.bfloat16 else tensor.float()


def with_our_recurrence(call: Callable[..., Any], operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Inductor would unroll a recurrent layer, for one length."""
    if operator in RECURRENT_LAYERS and (layer := RecurrentLayers.of(args)).suit_our_kernel:
        return as_recurrence(operator, layer, call)
    return call(operator, args, kwargs)


def _saves_attention(graph: Graph) -> bool:
    """Whether it keeps attention's statistics for a backward pass. Our kernel makes none."""
    name = str(internals.cpu_attention)
    attentions = [{"value": n} for n, node in enumerate(graph.nodes, len(graph.inputs)) if node.operator == name]
    return any(node.operator == GETITEM and node.args[0] in attentions and node.args[1] for node in graph.nodes)


def _in_one_layout(operator: Any, args: list[Any]) -> list[Any]:
    """Generated code trusts the strides foretold for batch norm's result, which holds only for plain layouts."""
    count = {internals.batch_norm_functional: 1, aten.native_batch_norm_backward.default: 2}.get(operator, 0)
    if not count:
        return args
    if count == 2:  # the dispatcher's caller cannot take a result that is None
        args = [*args[:-1], [True] * 3]
    x = args[count - 1]
    layout = torch.channels_last if x.ndim == 4 and example(x.stride(1)) == 1 else torch.contiguous_format
    return [*(tensor.contiguous(memory_format=layout) for tensor in args[:count]), *args[count:]]
