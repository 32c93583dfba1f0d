"""The values inside a fused step, as trees of its instructions. src/formula.h lists those."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_modcache.native.lowering.writer import Slot, word

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FUSED_DTYPES = (*FLOATS, *INTEGERS, torch.bool)
_MOST_INSTRUCTIONS, _MOST_INPUTS, _MOST_OUTPUTS = 96, 16, 8
_COMPARISONS = ("lt", "le", "eq", "ne")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, eq=False)
class Term:
    """A float32 or an int64. Truth values are the floats 0 and 1."""

    instruction: str
    operands: tuple["Term", ...] = ()
    is_integer: bool = False

    def __add__(self, other: "Term | float") -> "Term":
        return applied("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return applied("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return applied("sub", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return applied("mul", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return applied("div", self, other)

    def __rtruediv__(self, other: float) -> "Term":
        return applied("div", other, self)


def constant(number: float, is_integer: bool = False) -> Term:
    return Term(f"integer {int(number)}", is_integer=True) if is_integer else Term(f"float {float(number)!r}")


def loaded(slot: Slot, dtype: torch.dtype) -> Term:
    return Term(f"load {word(slot)} {dtype_name(dtype)}", is_integer=dtype in INTEGERS)


def applied(name: str, *operands: Term | float) -> Term:
    """On integers, it is the instruction of that name for them."""
    on_integers = any(isinstance(one, Term) and one.is_integer for one in operands)
    terms = tuple(one if isinstance(one, Term) else constant(one, on_integers) for one in operands)
    return Term(f"integer_{name}" if on_integers else name, terms, on_integers and name not in _COMPARISONS)


def rounded(term: Term, dtype: torch.dtype) -> Term:
    return Term(f"to_{dtype_name(dtype)}", (term,)) if dtype in FLOATS[1:] else term


class Stored(NamedTuple):
    term: Term
    dtype: torch.dtype
    is_per_row: bool = False


def instructions_for(results: Iterable[Stored]) -> list[str]:
    """Equal terms are computed once."""
    lines: list[str] = []
    positions: dict[str, int] = {}
    known: dict[Term, int] = {}

    def position_of(term: Term) -> int:
        if term not in known:
            line = " ".join([term.instruction, *(str(position_of(operand)) for operand in term.operands)])
            if line not in positions:
                positions[line] = len(lines)
                lines.append(line)
            known[term] = positions[line]
        return known[term]

    for term, dtype, is_per_row in results:
        is_rounded_by_storing = term.instruction == f"to_{dtype_name(dtype)}"
        position = position_of(term.operands[0] if is_rounded_by_storing else term)
        lines.append(f"{'store_per_row' if is_per_row else 'store'} {dtype_name(dtype)} {position}")
    return lines


def fit_in_one_step(results: Sequence[Stored]) -> bool:
    lines = instructions_for(results)
    inputs = sum(line.partition(" ")[0] == "load" for line in lines)
    return len(lines) <= _MOST_INSTRUCTIONS and inputs <= _MOST_INPUTS and len(results) <= _MOST_OUTPUTS
