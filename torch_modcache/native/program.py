"""A program as plain data. It holds no weights and no machine code, so it serves every processor."""

import json
import math
from dataclasses import dataclass
from typing import Any

from torch_modcache.plan.expressions import Expression
from torch_modcache.plan.graph import Node

VERSION = 1
_INTEGER_OPERATORS = ("+", "*", "//", "%", "max", "min", "**")
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_REAL_OPERATORS = ("+", "*", "/", "max", "min", "sqrt", "float")


@dataclass(frozen=True)
class Program:
    text: str  # one step on each line, as docs/format.md describes
    # What its `torch` steps call, in their order. A value in one is a position among that step's operands.
    operators: list[Node]

    def __str__(self) -> str:
        return self.text

    def encode(self) -> bytes:
        return json.dumps({"text": self.text, "operators": self.operators}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Program":
        fields = json.loads(data)
        return cls(fields["text"], [Node(*node) for node in fields["operators"]])


def is_integer_size(expression: Any) -> bool:
    """Whether the library can work it out."""
    if not isinstance(expression, list):
        is_symbol = isinstance(expression, str) and expression.isalnum()
        return is_symbol or (type(expression) is int and -(2**63) <= expression < 2**63)
    name, *operands = expression
    if name in _ROUNDINGS:
        return len(operands) == 1 and _is_real_size(operands[0])
    is_a_fraction = name == "**" and not (type(operands[1]) is int and operands[1] >= 0)
    return name in _INTEGER_OPERATORS and not is_a_fraction and all(map(is_integer_size, operands))


def _is_real_size(expression: Any) -> bool:
    if isinstance(expression, list) and expression[0] in _REAL_OPERATORS:
        return all(map(_is_real_size, expression[1:]))
    return math.isfinite(expression) if type(expression) is float else is_integer_size(expression)


def size_text(expression: Expression) -> str:
    if isinstance(expression, list) and expression[0] == "float":  # inside a rounding, every integer becomes one
        return size_text(expression[1])
    if isinstance(expression, list):
        return f"({expression[0]} {' '.join(map(size_text, expression[1:]))})"
    return str(expression)
