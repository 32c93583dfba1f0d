"""What translations write with, and the table that holds them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_modcache.plan.expressions import SYMBOLIC, Expression, example
from torch_modcache.to_onnx.model import Dialect, Literal, Node

NAN = "nan"  # the name of that number, which no operator may read


class Unsupported(Exception):
    """The device cannot compute this as torch does."""


@dataclass(frozen=True)
class Value:
    """A tensor. Its sizes may be symbolic, and comparing those makes a condition of the code."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    name: str = ""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_empty(self) -> bool:
        return 0 in map(example, self.shape)


class Varying(int):
    """The example of a size that varies."""


class Writer:
    def __init__(self, dialect: Dialect, expression_of: Callable[[Any], Expression]) -> None:
        self.dialect, self.expression_of = dialect, expression_of
        self.nodes: list[Node] = []
        self.literals: list[Literal] = []
        self.assumed_zero: list[str] = []  # a call in which one is not is declined
        self.fillers: dict[str, Any] = {}  # by name, the number that each stands for
        self.truths_of_masks: dict[str, Value] = {}  # for each that is zero where true, and else minus infinity

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """An operand is a Value, a name or a number."""
        if operator not in self.dialect.operators:
            raise Unsupported
        inputs = list(map(self.name_of, operands))
        require(NAN not in inputs)
        self.nodes.append(Node(operator, inputs, output := f"v{len(self.nodes)}", attributes))
        return output

    def name_of(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Value):
            require(not operand.is_empty)
            return operand.name
        require(isinstance(example(operand), int | float) and abs(example(operand)) <= self.dialect.largest)
        return self._literal("number", [operand])

    def filler(self, number: Any) -> str:
        """A number that may be far below the range, if it turns out to be a mask's."""
        if isinstance(number, float) and math.isnan(number):
            return NAN
        is_low = isinstance(number, int | float) and number < -self.dialect.largest
        name = self._literal("number", [self.dialect.masked]) if is_low else self.name_of(number)
        if isinstance(number, int | float):
            self.fillers[name] = number
        return name

    def scalar(self, number: Any) -> str:
        """With no dimension, as some operators want their settings."""
        require(abs(number) <= self.dialect.largest)
        return self._literal("scalar", [number])

    def integers(self, numbers: Sequence[Any]) -> str:
        return self._literal("integers", numbers)

    def causal_mask(self, rows: Any, columns: Any) -> str:
        return self._literal("causal", [rows, columns])

    def reshaped(self, operand: Any, shape: Sequence[Any]) -> str:
        """A tensor of no dimensions has one here."""
        require(len(shape) <= self.dialect.highest_rank)
        varying = [isinstance(size, SYMBOLIC) for size in shape]
        if sum(varying) == 1:  # then the shape need not be sent with each call
            shape = [-1 if varies else size for size, varies in zip(shape, varying, strict=True)]
        return self.add("Reshape", operand, self.integers(shape or [1]))

    def _literal(self, kind: str, numbers: Sequence[Any]) -> str:
        self.literals.append(Literal(name := f"c{len(self.literals)}", kind, list(map(self.expression_of, numbers))))
        return name


def require(condition: Any) -> None:
    if not condition:
        raise Unsupported


def fixed(*numbers: Any) -> list[Any]:
    """For attributes, which cannot follow the sizes."""
    require(not any(isinstance(number, (*SYMBOLIC, Varying)) for number in numbers))
    return list(numbers)


# It takes the operator's arguments by name, and its result without a name, or a list of those. It returns the result's
# name, or a list with None for each result that it cannot give.
Translation = Callable[[Writer, dict[str, Any], Any], Any]
# By the operator's name in `aten`, with or without its overload.
TRANSLATIONS: dict[str, Translation] = {}
# Those that only move values, and so serve truth values too.
MOVES: set[Translation] = set()


def translates(names: str, only_moves: bool = False) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names.split(), translation))
        if only_moves:
            MOVES.add(translation)
        return translation

    return register
