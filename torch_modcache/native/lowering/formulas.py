"""The operators that a fused step can compute, each as a formula of its operands."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_modcache.native.lowering.operands import Operands
from torch_modcache.native.lowering.terms import FLOATS, INTEGERS, Term, applied
from torch_modcache.native.lowering.writer import Unsupported
from torch_modcache.plan.graph import find_operator

NUMBERS, ALL = (*FLOATS, *INTEGERS), (*FLOATS, *INTEGERS, torch.bool)


class Shape(enum.Enum):
    ELEMENTWISE = enum.auto()
    COMPARISON = enum.auto()  # elementwise too, but computed in the operands' dtype
    ALONG_ROWS = enum.auto()  # it reduces along the last dimension of its first operand


class Formula(NamedTuple):
    terms: Callable[[Operands], Any]  # one term, or one for each result
    dtypes: tuple[torch.dtype, ...]  # that it can compute in
    shape: Shape
    is_exact: bool  # whether its result needs no rounding to a narrow float


FORMULAS: dict[Any, Formula] = {}


def _define(
    names: str,
    terms: Callable[[Operands], Any],
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    shape: Shape = Shape.ELEMENTWISE,
    is_exact: bool = False,
) -> None:
    for name in names.split():
        FORMULAS[find_operator(f"aten.{name}")] = Formula(terms, dtypes, shape, is_exact)


def _of_self(instruction: str) -> Callable[[Operands], Term]:
    return lambda given: applied(instruction, given["self"])


def _where(condition: Term, chosen: Term | float, otherwise: Term | float) -> Term:
    return applied("where", condition, chosen, otherwise)


def _between(x: Term, least: Term | float, most: Term | float) -> Term:
    return applied("min", applied("max", x, least), most)


def _scaled(given: Operands, name: str) -> Term:
    return given[name] if given.arguments["alpha"] == 1 else given[name] * given["alpha"]


def _quotient(given: Operands) -> Term:
    if given.has("rounding_mode"):
        raise Unsupported
    return given["self"] / given.exact("other")


def _power(given: Operands) -> Term:
    x, exponent = given["self"], given.arguments["exponent"]
    ways: dict[float, Term] = {1: x, 2: x * x, 3: x * x * x, -1: 1 / x, -2: 1 / (x * x)}
    if given.dtype is not torch.float16:  # for which torch takes no root, and makes no NaN of minus infinity
        ways |= {0.5: applied("sqrt", x), -0.5: 1 / applied("sqrt", x)}
    if not isinstance(exponent, int | float) or exponent not in ways:
        raise Unsupported
    return ways[exponent]


def _clamped(given: Operands) -> Term:
    x = applied("max", given["self"], given["min"]) if given.has("min") else given["self"]
    return applied("min", x, given["max"]) if given.has("max") else x


def _negated(given: Operands) -> Term:
    return applied("neg", given["self"]) if given.dtype in FLOATS else 0 - given["self"]


def _bitwise(name: str, on_truths: str) -> Callable[[Operands], Term]:
    return lambda given: applied(on_truths if given.dtype is torch.bool else name, given["self"], given["other"])


def _logical(instruction: str) -> Callable[[Operands], Term]:
    return lambda given: applied(instruction, given.truth("self"), given.truth("other"))


def _comparison(instruction: str, left: str, right: str) -> Callable[[Operands], Term]:
    return lambda given: applied(instruction, given[left], given[right])


def _gelu(given: Operands) -> Term:
    return applied("gelu_by_tanh" if given.arguments["approximate"] == "tanh" else "gelu", given["self"])


def _gelu_backward(given: Operands) -> Term:
    x = given["self"]
    if given.arguments["approximate"] != "tanh":
        return given["grad_output"] * applied("gelu_slope", x)
    steepness, bend = 0.7978845608028654, 0.044715
    inner = applied("tanh", (x * x * x * bend + x) * steepness)
    inner_slope = (x * x * (3 * bend) + 1) * steepness
    return given["grad_output"] * ((inner + 1) * 0.5 + x * 0.5 * (1 - inner * inner) * inner_slope)


def _silu_backward(given: Operands) -> Term:
    share = applied("sigmoid", given["self"])
    return given["grad_output"] * share * (given["self"] * (1 - share) + 1)


def _softplus(given: Operands) -> Term:
    x, steepness = given["self"], given.exact("beta")
    power = applied("exp", x * steepness)
    # The quotient undoes the rounding of the sum, as log1p does.
    total = power + 1
    logarithm = _where(applied("eq", total, 1), power, applied("log", total) * (power / (total - 1)))
    logarithm = _where(applied("eq", power, torch.inf), torch.inf, logarithm)
    return _where(applied("lt", given.exact("threshold"), x * steepness), x, logarithm / steepness)


def _softplus_backward(given: Operands) -> Term:
    scaled, tangent = given["self"] * given.exact("beta"), given["grad_output"]
    power = applied("exp", scaled)
    return _where(applied("lt", given.exact("threshold"), scaled), tangent, tangent * power / (power + 1))


def _elu(given: Operands) -> Term:
    x, scale = given["self"], given.exact("scale")
    inner = x * given.exact("input_scale")
    less_one = applied("tanh", inner * 0.5) * (applied("exp", inner) + 1)  # expm1, which keeps a tiny x
    return _where(applied("lt", 0, x), x * scale, less_one * (given.exact("alpha") * scale))


def _leaky_relu_backward(given: Operands) -> Term:
    return given["grad_output"] * _where(applied("lt", 0, given["self"]), 1, given.exact("negative_slope"))


def _length(given: Operands) -> Term:
    if given.arguments["ord"] != 2:
        raise Unsupported
    return applied("sqrt", applied("row_sum", given["self"] * given["self"]))


def _hardtanh_backward(given: Operands) -> Term:
    # Torch's vector and scalar code disagree about a NaN. This is the former.
    x = given["self"]
    is_inside = applied("lt", given.exact("min_val"), x) * applied("lt", x, given.exact("max_val"))
    return _where(is_inside, given["grad_output"], 0)


def _layer_norm(given: Operands) -> list[Term]:
    x = given["input"]
    mean = applied("row_centre", x)
    factor = 1 / applied("sqrt", applied("row_mean_square", x - mean) + given.exact("eps"))
    y = (x - mean) * factor
    if given.has("weight") and given.has("bias"):
        y = applied("mul_add", y, given.exact("weight"), given.exact("bias"))
    elif given.has("weight"):
        y = y * given.exact("weight")
    elif given.has("bias"):
        y = y + given.exact("bias")
    return [y, mean, factor]


def _softmax(given: Operands) -> Term:
    shares = applied("exp", given["self"] - applied("row_max", given["self"]))
    return shares * (1 / applied("row_sum", shares))


def _safe_softmax(given: Operands) -> Term:
    is_all_hidden = applied("eq", applied("row_max", given["self"]), -torch.inf)
    return _where(is_all_hidden, 0, _softmax(given))


def _log_softmax(given: Operands) -> Term:
    shifted = given["self"] - applied("row_max", given["self"])
    return shifted - applied("log", applied("row_sum", applied("exp", shifted)))


def _softmax_backward(given: Operands) -> Term:
    tangent, shares = given["grad_output"], given["output"]
    return (tangent - applied("row_sum", tangent * shares)) * shares


def _log_softmax_backward(given: Operands) -> Term:
    tangent = given["grad_output"]
    return tangent - applied("exp", given["output"]) * applied("row_sum", tangent)


# Arithmetic
_define("add.Tensor add.Scalar", lambda given: given["self"] + _scaled(given, "other"), NUMBERS)
_define("sub.Tensor sub.Scalar", lambda given: given["self"] - _scaled(given, "other"), NUMBERS)
_define("rsub.Tensor rsub.Scalar", lambda given: given["other"] - _scaled(given, "self"), NUMBERS)
_define("mul.Tensor mul.Scalar", lambda given: given["self"] * given.exact("other"), ALL)
_define("div.Tensor div.Scalar div.Tensor_mode", _quotient)
_define("addcmul.default", lambda given: given["self"] + given.exact("value") * given["tensor1"] * given["tensor2"])
_define("pow.Tensor_Scalar", _power)
_define("reciprocal.default", lambda given: 1 / given["self"])
_define("rsqrt.default", lambda given: 1 / applied("sqrt", given["self"]))
_define("neg.default", _negated, NUMBERS, is_exact=True)
_define("abs.default", _of_self("abs"), is_exact=True)
for _name in ("sqrt", "exp", "log", "tanh", "sigmoid", "silu"):
    _define(f"{_name}.default", _of_self(_name))

# Choosing
_define("_to_copy.default", lambda given: given.cast("self"), ALL, is_exact=True)
_define("where.self", lambda given: _where(given.truth("condition"), given["self"], given["other"]), ALL, is_exact=True)
_define(
    "masked_fill.Scalar masked_fill.Tensor",
    lambda given: _where(given.truth("mask"), given["value"], given["self"]),
    ALL,
    is_exact=True,
)
_define("maximum.default", lambda given: applied("max", given["self"], given["other"]), ALL, is_exact=True)
_define("minimum.default", lambda given: applied("min", given["self"], given["other"]), ALL, is_exact=True)
_define(
    "clamp.default clamp.Tensor clamp_min.default clamp_min.Tensor clamp_max.default clamp_max.Tensor",
    _clamped,
    NUMBERS,
    is_exact=True,
)

# Truth
for _name, _instruction, _order in (
    *((name, name, ("self", "other")) for name in ("lt", "le", "eq", "ne")),
    ("gt", "lt", ("other", "self")),
    ("ge", "le", ("other", "self")),
):
    _define(f"{_name}.Tensor {_name}.Scalar", _comparison(_instruction, *_order), ALL, Shape.COMPARISON)
_define("isnan.default", _comparison("ne", "self", "self"), ALL, Shape.COMPARISON)
for _name, _instruction in (("and", "min"), ("or", "max"), ("xor", "ne")):
    _define(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar", _bitwise(_name, _instruction), (*INTEGERS, torch.bool))
    _define(f"logical_{_name}.default", _logical(_instruction), (torch.bool,))
_define("logical_not.default bitwise_not.default", lambda given: 1 - given.truth("self"), (torch.bool,))

# Activations, and their gradients
_define("relu.default", lambda given: applied("max", given["self"], 0), NUMBERS, is_exact=True)
_define("hardtanh.default", lambda given: _between(given["self"], given["min_val"], given["max_val"]), is_exact=True)
_define("hardsigmoid.default", lambda given: _between(given["self"] + 3, 0, 6) / 6)
_define("hardswish.default", lambda given: given["self"] * _between(given["self"] + 3, 0, 6) / 6)
_define(
    "leaky_relu.default",
    lambda given: given["self"] * _where(applied("lt", 0, given["self"]), 1, given.exact("negative_slope")),
)
_define("leaky_relu_backward.default", _leaky_relu_backward)
_define("softplus.default", _softplus)
_define("softplus_backward.default", _softplus_backward)
_define("elu.default", _elu)
_define("gelu.default", _gelu)
_define("gelu_backward.default", _gelu_backward)
_define("silu_backward.default", _silu_backward)
_define("hardtanh_backward.default", _hardtanh_backward, is_exact=True)
_define("tanh_backward.default", lambda given: given["grad_output"] * (1 - given["output"] * given["output"]))
_define("sigmoid_backward.default", lambda given: given["grad_output"] * (1 - given["output"]) * given["output"])
_define(
    "threshold_backward.default",
    lambda given: _where(applied("le", given["self"], given.exact("threshold")), 0, given["grad_output"]),
    is_exact=True,
)
_define("native_dropout_backward.default", lambda given: given["grad_output"] * given["mask"] * given.exact("scale"))

# Along rows
_define("sum.dim_IntList", _of_self("row_sum"), shape=Shape.ALONG_ROWS)
_define("mean.dim", _of_self("row_mean"), shape=Shape.ALONG_ROWS)
_define("amax.default", _of_self("row_max"), shape=Shape.ALONG_ROWS, is_exact=True)
_define("linalg_vector_norm.default", _length, shape=Shape.ALONG_ROWS)
_define("native_layer_norm.default", _layer_norm, shape=Shape.ALONG_ROWS)
_define("_softmax.default", _softmax, shape=Shape.ALONG_ROWS)
_define("_safe_softmax.default", _safe_softmax, shape=Shape.ALONG_ROWS)
_define("_log_softmax.default", _log_softmax, shape=Shape.ALONG_ROWS)
_define("_softmax_backward_data.default", _softmax_backward, shape=Shape.ALONG_ROWS)
_define("_log_softmax_backward_data.default", _log_softmax_backward, shape=Shape.ALONG_ROWS)
