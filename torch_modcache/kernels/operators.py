"""The one table of our kernels. Their operators in torch and their C declarations both follow from it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.operators.recurrence import OWN_OPERATORS

_NAMESPACE = "modcache"
_C_TYPES = {
    **{"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*"},
    **{"int": "int64_t", "bool": "int32_t", "float": "double"},
}


class Source(NamedTuple):
    file: str  # in this folder
    macros: tuple[str, ...] = ()  # with which one file makes several kernels


class Activation(enum.IntEnum):
    """As in vectors.h."""

    NONE = 0
    RELU = enum.auto()
    RELU6 = enum.auto()
    GELU = enum.auto()
    GELU_BY_TANH = enum.auto()
    SILU = enum.auto()
    HARDSWISH = enum.auto()
    ROUGH_GELU = enum.auto()  # for lowered precisions


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    file: str
    macro: str
    parameters: dict[str, str]  # from name to type, as in torch's schemas
    result: Callable[..., torch.Tensor]  # works out the result's shape from arguments without data

    @property
    def function(self) -> str:
        """The name by which AOTInductor calls it."""
        return f"aoti_torch_cpu_{_NAMESPACE}_{self.name}"

    @property
    def source(self) -> Source:
        return Source(self.file, (f"KERNEL={self.function}", *filter(None, [self.macro])))

    @cached_property
    def overload(self) -> Any:
        """The operator that stands for it in a graph. It is defined on first use, so only a compiler has it."""
        name = f"{_NAMESPACE}_{self.name}"
        parameters = ", ".join(f"{kind} {parameter}" for parameter, kind in self.parameters.items())
        torch.library.define(f"{_NAMESPACE}::{name}", f"({parameters}) -> Tensor")
        torch.library.register_fake(f"{_NAMESPACE}::{name}", self.result)
        return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _float_dtype(is_bf16: bool) -> torch.dtype:
    return torch.bfloat16 if is_bf16 else torch.float32


def _linear_result(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _layer_result(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    features, window_height, window_width, down, across, top, bottom, left, right, _, gives_bf16 = rest[4:]
    height = (x.shape[1] + top + bottom - window_height) // down + 1
    width = (x.shape[2] + left + right - window_width) // across + 1
    return x.new_empty(x.shape[0], height, width, features, dtype=_float_dtype(gives_bf16))


def _attention_result(query: torch.Tensor, _: torch.Tensor, value: torch.Tensor, *rest: Any) -> torch.Tensor:
    batch, heads, queries = query.shape[:3]
    return query.new_empty(batch, queries, heads, value.shape[3], dtype=_float_dtype(rest[-1]))


def _decoding_result(query: torch.Tensor, _: torch.Tensor, value: torch.Tensor, *rest: Any) -> torch.Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _decoding(number: str) -> Kernel:
    parameters = dict.fromkeys(("query", "key", "value"), "Tensor")
    parameters |= {"new_key": "Tensor?", "new_value": "Tensor?", "mask": "Tensor?", "scale": "float"}
    name = f"decoding_attention_{number.lower()}"
    return Kernel(name, "decoding_attention.cpp", f"NUMBER={number}", parameters, _decoding_result)


def _linear(number: str) -> Kernel:
    parameters = {"x": "Tensor", "weight": "Tensor", "bias": "Tensor?"}
    return Kernel(f"linear_{number.lower()}", "linear.cpp", f"NUMBER={number}", parameters, _linear_result)


def _layer(name: str, file: str, macro: str = "") -> Kernel:
    """Its input, residual and result have their channels last, and each is float32 or bfloat16. Its bias is float32."""
    parameters = {"x": "Tensor", "weights": "Tensor", "extra": "Tensor?", "bias": "Tensor", "residual": "Tensor?"}
    parameters |= dict.fromkeys(("features", "window_height", "window_width", "down", "across"), "int")
    parameters |= dict.fromkeys(("top", "bottom", "left", "right", "activation"), "int")
    return Kernel(name, file, macro, {**parameters, "gives_bf16": "bool"}, _layer_result)


def _attention(name: str, product_format: str) -> Kernel:
    parameters = {"query": "Tensor", "key": "Tensor", "value": "Tensor", "mask": "Tensor?"}
    parameters |= {"scale": "float", "is_causal": "bool", "gives_bf16": "bool"}
    return Kernel(name, "attention.cpp", f"FORMAT={product_format}", parameters, _attention_result)


_NUMBERS = {torch.float32: "float", torch.bfloat16: "Bf16", torch.float16: "Fp16"}
# On weights as they lie, by their dtype.
LINEAR = {dtype: _linear(number) for dtype, number in _NUMBERS.items()}
DECODING_ATTENTION = {dtype: _decoding(number) for dtype, number in _NUMBERS.items()}
# On packed weights, by their precision.
CONVOLUTION = {
    "float32": _layer("convolution", "convolution.cpp", "FLOAT32"),
    "bf16": _layer("convolution_bf16", "convolution.cpp", "NARROW_BITS=16"),
    "int8": _layer("convolution_int8", "convolution.cpp", "INT8"),
    "int8 weights": _layer("convolution_int8_weights", "convolution.cpp", "NARROW_BITS=8"),
    "int4": _layer("convolution_int4", "convolution.cpp", "NARROW_BITS=4"),
}
WINOGRAD = _layer("winograd", "winograd.cpp")
DEPTHWISE = _layer("depthwise", "depthwise.cpp")
ATTENTION = _attention("attention", "Float32")
ATTENTION_BF16 = _attention("attention_bf16", "Bfloat16")  # only for a processor with those instructions
KERNELS = (
    *(*LINEAR.values(), *CONVOLUTION.values(), WINOGRAD, DEPTHWISE),
    *(ATTENTION, ATTENTION_BF16, *DECODING_ATTENTION.values()),
)


def sources() -> dict[Any, Source]:
    """By operator. Those that plans name are defined along with plans."""
    of_plans = dict.fromkeys(OWN_OPERATORS.values(), Source("recurrence.cpp"))
    return {kernel.overload: kernel.source for kernel in KERNELS} | of_plans


def declaration(operator: Any) -> str:
    """Of the C function, under the name by which AOTInductor calls the operator."""
    schema = internals.schema(operator)
    parameters = [*(_C_TYPES[str(one.type)] for one in schema.arguments), *["AtenTensorHandle*"] * len(schema.returns)]
    return f"AOTITorchError aoti_torch_cpu_{schema.name.partition('::')[2]}({', '.join(parameters)})"


def sources_needed_by(module: torch.fx.GraphModule) -> list[Source]:
    called = {node.target for node in module.graph.nodes}
    return sorted({source for operator, source in sources().items() if operator in called})
