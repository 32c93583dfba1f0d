"""Sizes as plain data: a number, a symbol's name, or `[operator, *operands]`."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from torch_modcache.errors import CaptureError

Expression = Any
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class SymbolicArgument:
    """Holds a symbolic number among a node's arguments, where fx wants only nodes and constants."""

    number: Any


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: reduce(function, operands)


# Each works on numbers and on torch's symbolic numbers.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": _folded(operator.add),
    "*": _folded(operator.mul),
    "**": operator.pow,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": _folded(torch.sym_max),
    "min": _folded(torch.sym_min),
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": torch.sym_float,
    "sqrt": torch.sym_sqrt,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": _folded(operator.and_),
    "or": _folded(operator.or_),
    "not": torch.sym_not,
}

_SYMPY_CLASSES = {
    "Add": "+",
    "Mul": "*",
    "Pow": "**",
    "PowByNatural": "**",
    "FloatPow": "**",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Max": "max",
    "Min": "min",
    "Abs": "abs",
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "ToFloat": "float",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "And": "and",
    "Or": "or",
    "Not": "not",
}


def evaluate(expression: Expression, sizes: Mapping[str, Any]) -> Any:
    if isinstance(expression, str):
        return sizes[expression]
    if isinstance(expression, list):
        return _OPERATORS[expression[0]](*[evaluate(operand, sizes) for operand in expression[1:]])
    return expression


def symbols_in(expression: Expression) -> set[str]:
    if isinstance(expression, list):
        return set().union(*map(symbols_in, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def renamed(expression: Expression, names: Mapping[str, str]) -> Expression:
    if isinstance(expression, list):
        return [expression[0], *(renamed(operand, names) for operand in expression[1:])]
    return names[expression] if isinstance(expression, str) else expression


def shown(expression: Expression, nested: bool = False) -> str:
    if not isinstance(expression, list):
        return str(expression)
    name, *operands = expression
    if name.isalpha() and name not in ("and", "or"):
        return f"{name}({', '.join(map(shown, operands))})"
    text = f" {name} ".join(shown(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text


def from_sympy(term: Any, rename: Callable[[str], str]) -> Expression:
    kind = type(term).__name__
    if term.is_Symbol:
        return rename(term.name)
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(term)
    if term.is_Integer:
        return int(term)
    if term.is_Float or term.is_Rational:
        return float(term)
    if kind not in _SYMPY_CLASSES:
        raise CaptureError(f"forward computes with a size in a way that cannot be stored ({kind})")
    return [_SYMPY_CLASSES[kind], *[from_sympy(operand, rename) for operand in term.args]]


def from_number(number: Any, rename: Callable[[str], str]) -> Expression:
    return from_sympy(number.node.expr, rename) if isinstance(number, SYMBOLIC) else number


def example(number: Any) -> Any:
    """The value that a number has in the call being traced. Unlike int(), this does not pin it to that value."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number
