"""Elementwise operators and reductions.

Comparisons stay with torch, since a device's rounding would flip them. So do sines, which a GPU gets wrong
far from zero.
"""

import math
from typing import Any

import torch

from torch_modcache.plan.expressions import example
from torch_modcache.to_onnx.moves import expanded
from torch_modcache.to_onnx.writer import NAN, Value, Writer, fixed, require, translates

_UNARY = {name: name.capitalize() for name in "abs erf exp log neg reciprocal relu sigmoid sqrt".split()}  # noqa: SIM905
_HIGHEST_POWER = 4


@translates(" ".join(_UNARY))
def _unary(writer: Writer, given: dict[str, Any], _: Value) -> str:
    return writer.add(_UNARY[given["operator"]], given["self"])


@translates("tanh")
def _tanh(writer: Writer, given: dict[str, Any], _: Value) -> str:
    return _linear_near_zero(writer, "Tanh", given["self"], up_to=4e-3)


def _linear_near_zero(writer: Writer, operator: str, x: Value, up_to: float) -> str:
    """A GPU makes the operator of exponentials, which lose a small value's digits."""
    result = writer.add(operator, x)
    if writer.dialect.is_half:
        return result
    return writer.add("Where", writer.add("Greater", writer.add("Abs", x), up_to), result, x)


def _scaled(writer: Writer, operand: Any, factor: Any) -> Any:
    if fixed(factor) == [1]:
        return operand
    return writer.add("Mul", operand, factor) if isinstance(operand, Value | str) else operand * factor


@translates("add.Tensor add.Scalar sub.Tensor sub.Scalar")
def _sum(writer: Writer, given: dict[str, Any], _: Value) -> str:
    return writer.add(given["operator"].capitalize(), given["self"], _scaled(writer, given["other"], given["alpha"]))


@translates("rsub")
def _subtracted_from(writer: Writer, given: dict[str, Any], _: Value) -> str:
    return writer.add("Sub", given["other"], _scaled(writer, given["self"], given["alpha"]))


@translates("mul.Tensor mul.Scalar div.Tensor div.Scalar")
def _product(writer: Writer, given: dict[str, Any], _: Value) -> str:
    other = given["other"]
    # In fp16 a tiny factor would lose its digits.
    require(not isinstance(other, float) or other == 0 or abs(other) >= writer.dialect.smallest)
    if given["operator"] == "div" and not isinstance(other, Value):
        require(abs(example(other)) * writer.dialect.smallest <= 1)
    return writer.add(given["operator"].capitalize(), given["self"], other)


@translates("addcmul")
def _added_product(writer: Writer, given: dict[str, Any], _: Value) -> str:
    product = writer.add("Mul", given["tensor1"], given["tensor2"])
    return writer.add("Add", given["self"], _scaled(writer, product, given["value"]))


@translates("rsqrt")
def _inverse_root(writer: Writer, given: dict[str, Any], _: Value) -> str:
    return writer.add("Reciprocal", writer.add("Sqrt", given["self"]))


@translates("pow.Tensor_Scalar")
def _power(writer: Writer, given: dict[str, Any], _: Value) -> str:
    x, (exponent,) = writer.name_of(given["self"]), fixed(given["exponent"])
    require(abs(exponent) in (0.5, *range(1, _HIGHEST_POWER + 1)))
    power = writer.add("Sqrt", x) if abs(exponent) == 0.5 else x
    for _step in range(int(abs(exponent)) - 1):
        power = writer.add("Mul", power, x)
    return writer.add("Reciprocal", power) if exponent < 0 else power


@translates("gelu")
def _gelu(writer: Writer, given: dict[str, Any], _: Value) -> str:
    return writer.add("Gelu", given["self"], approximate=given["approximate"])


@translates("silu")
def _silu(writer: Writer, given: dict[str, Any], _: Value) -> str:
    return writer.add("Mul", given["self"], writer.add("Sigmoid", given["self"]))


@translates("hardsigmoid hardswish")
def _hard_gate(writer: Writer, given: dict[str, Any], _: Value) -> str:
    """The NPU's plug-in would fuse a HardSigmoid with its product, and get that wrong."""
    slope = writer.add("Add", writer.add("Mul", given["self"], 1 / 6), 0.5)
    gate = writer.add("Clip", slope, writer.scalar(0), writer.scalar(1))
    return writer.add("Mul", given["self"], gate) if given["operator"] == "hardswish" else gate


@translates("leaky_relu")
def _leaky_relu(writer: Writer, given: dict[str, Any], _: Value) -> str:
    require(abs(*fixed(given["negative_slope"])) <= 1)
    return writer.add("LeakyRelu", given["self"], alpha=float(given["negative_slope"]))


@translates("elu")
def _elu(writer: Writer, given: dict[str, Any], _: Value) -> str:
    require(fixed(given["alpha"], given["scale"], given["input_scale"]) == [1, 1, 1])
    return _linear_near_zero(writer, "Elu", given["self"], up_to=3e-4)


@translates("hardtanh clamp.default clamp_min.default clamp_max.default")
def _clamp(writer: Writer, given: dict[str, Any], _: Value) -> str:
    low, high = fixed(given.get("min", given.get("min_val")), given.get("max", given.get("max_val")))
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    require(low <= high and not 0 < abs(low) < writer.dialect.smallest)
    end = writer.dialect.largest if writer.dialect.is_half else torch.finfo().max  # no value lies beyond it
    bounds = ["" if low <= -end else writer.scalar(low), "" if high >= end else writer.scalar(high)]
    return writer.add("Clip", given["self"], *bounds) if any(bounds) else writer.name_of(given["self"])


def chosen(writer: Writer, truth: Value | str, if_true: Any, if_false: Any) -> str:
    return writer.add("Where", writer.add("Greater", truth, 0.5), if_true, if_false)


@translates("where.self")
def _where(writer: Writer, given: dict[str, Any], result: Value) -> str:
    if given["other"].name == NAN:  # as torch's attention layers have for a row that sees nothing
        writer.assumed_zero.append(writer.add("Sub", 1, given["condition"]))
        return expanded(writer, given["self"], result)
    name = chosen(writer, given["condition"], given["self"], given["other"])
    if [writer.fillers.get(given[side].name) for side in ("self", "other")] == [0, -math.inf]:
        writer.truths_of_masks[name] = given["condition"]
    return name


@translates("masked_fill")
def _masked_fill(writer: Writer, given: dict[str, Any], result: Value) -> str:
    filler = given["value"] if isinstance(given["value"], Value) else writer.filler(given["value"])
    return chosen(writer, given["mask"], filler, expanded(writer, given["self"], result))


@translates("logical_not bitwise_not", only_moves=True)
def _not(writer: Writer, given: dict[str, Any], _: Value) -> str:
    require(not given["self"].dtype.is_floating_point)
    return writer.add("Sub", 1, given["self"])


def reduced(writer: Writer, operator: str, x: Any, dims: Any) -> str:
    return writer.add(operator, x, writer.integers(sorted(dims)), keepdims=1)


def _dims_of(given: dict[str, Any]) -> list[int]:
    rank = max(given["self"].rank, 1)
    return [dim % rank for dim in given.get("dim") or range(rank)]


@translates("sum.default sum.dim_IntList mean.default mean.dim amax")
def _reduction(writer: Writer, given: dict[str, Any], result: Value) -> str:
    operator = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax"}[given["operator"]]
    return writer.reshaped(reduced(writer, operator, given["self"], _dims_of(given)), result.shape)


@translates("linalg_vector_norm")
def _length(writer: Writer, given: dict[str, Any], result: Value) -> str:
    require(fixed(given["ord"]) == [2])
    squares = writer.add("Mul", given["self"], given["self"])
    return writer.reshaped(writer.add("Sqrt", reduced(writer, "ReduceSum", squares, _dims_of(given))), result.shape)


@translates("_softmax _safe_softmax")
def _softmax(writer: Writer, given: dict[str, Any], result: Value) -> str:
    """A row that is all hidden is noticed, and left to the next device."""
    return writer.add("Softmax", given["self"], axis=given["dim"] % max(result.rank, 1))


@translates("_log_softmax")
def _log_softmax(writer: Writer, given: dict[str, Any], result: Value) -> str:
    x, dims = given["self"], [given["dim"] % max(result.rank, 1)]
    shifted = writer.add("Sub", x, reduced(writer, "ReduceMax", x, dims))
    total = reduced(writer, "ReduceSum", writer.add("Exp", shifted), dims)
    return writer.add("Sub", shifted, writer.add("Log", total))


def normalized(writer: Writer, x: Any, dim: int, size: int, epsilon: float, gain: Any = None, shift: Any = None) -> str:
    """Along its last dimension. It is centred first, since a kernel that subtracts squares loses a small spread."""
    centred = writer.add("Sub", x, reduced(writer, "ReduceMean", x, [dim]))
    gain = gain or writer.add("Expand", 1, writer.integers([size]))
    return writer.add("LayerNormalization", centred, gain, *filter(None, [shift]), axis=-1, epsilon=epsilon)


@translates("native_layer_norm")
def _layer_norm(writer: Writer, given: dict[str, Any], results: list[Value]) -> list[str | None]:
    x, inner = given["input"], fixed(*given["normalized_shape"])
    gain, shift, size = given["weight"], given["bias"], math.prod(inner)
    if len(inner) == 1:
        return [normalized(writer, x, x.rank - 1, size, given["eps"], gain, shift), None, None]
    rows = writer.reshaped(x, [math.prod(x.shape[: -len(inner)]), size])
    y = writer.reshaped(normalized(writer, rows, 1, size, given["eps"]), x.shape)
    return [_with_gain_and_shift(writer, y, gain, shift), None, None]


def _with_gain_and_shift(writer: Writer, x: str, gain: Any, shift: Any) -> str:
    x = writer.add("Mul", x, gain) if gain else x
    return writer.add("Add", x, shift) if shift else x


@translates("native_group_norm")
def _group_norm(writer: Writer, given: dict[str, Any], _: list[Value]) -> list[str | None]:
    x, (groups,) = given["input"], fixed(given["group"])
    size = math.prod(x.shape[1:]) // groups
    y = normalized(writer, writer.reshaped(x, [x.shape[0], groups, size]), 2, size, given["eps"])
    by_channel = [x.shape[1], *[1] * (x.rank - 2)]
    gain, shift = (given[name] and writer.reshaped(given[name], by_channel) for name in ("weight", "bias"))
    return [_with_gain_and_shift(writer, writer.reshaped(y, x.shape), gain, shift), None, None]
