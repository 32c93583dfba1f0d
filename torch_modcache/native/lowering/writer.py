"""Collects the lines of a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_modcache.native.program import VERSION, Program, is_integer_size, size_text
from torch_modcache.plan.expressions import SymbolicArgument
from torch_modcache.plan.graph import Node, TensorSpec


class Unsupported(Exception):
    """No step of ours does this, so it is left to torch."""


class Slot(NamedTuple):
    """A value of the program."""

    number: int


def word(argument: Any) -> str:
    if isinstance(argument, Slot):
        return f"%{argument.number}"
    if isinstance(argument, list | tuple):
        return f"[{' '.join(map(word, argument))}]"
    if isinstance(argument, SymbolicArgument):
        if not is_integer_size(argument.number):
            raise Unsupported
        return size_text(argument.number)
    if isinstance(argument, bool):
        return str(int(argument))
    return "_" if argument is None else str(argument)


class Writer:
    def __init__(self, symbol_count: int, input_count: int) -> None:
        self.inputs = list(map(Slot, range(input_count)))
        self._lines = [f"program {VERSION} symbols {symbol_count} inputs {input_count}"]
        self._operators: list[Node] = []
        self._value_count = input_count

    def step(self, name: str, *arguments: Any) -> Slot:
        return self.step_with_results(1, name, *arguments)[0]

    def step_with_results(self, count: int, name: str, *arguments: Any) -> list[Slot]:
        results = list(map(Slot, range(self._value_count, self._value_count + count)))
        self._lines.append(" ".join([*map(word, results), "=", name, *map(word, arguments)]))
        self._value_count += count
        return results

    def torch_step(self, node: Node, operands: list[Slot], result_count: int) -> list[Slot]:
        self._operators.append(node)
        return self.step_with_results(result_count, "torch", node.operator, operands)

    def finish(self, results: Sequence[Slot], specs: Sequence[TensorSpec]) -> Program:
        words = ["return"]
        for slot, spec in zip(results, specs, strict=True):
            words += [word(slot), *(word(list(map(SymbolicArgument, part))) for part in (spec.shape, spec.strides))]
        return Program("\n".join([*self._lines, " ".join(words)]), self._operators)
