"""An operator's arguments as terms, converted as torch would convert them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_modcache.native.lowering.terms import FLOATS, INTEGERS, Term, applied, constant, rounded
from torch_modcache.native.lowering.writer import Unsupported, word
from torch_modcache.plan.expressions import SymbolicArgument
from torch_modcache.symbolic.traced import VALUE


class Operands:
    def __init__(self, arguments: dict[str, Any], dtype: torch.dtype, term_of: Callable[[fx.Node], Term]) -> None:
        """`dtype` is the one that the operator computes in."""
        self.arguments, self.dtype, self._term_of = arguments, dtype, term_of

    def __getitem__(self, name: str) -> Term:
        return self._promoted(self.arguments[name], rounds=True)

    def has(self, name: str) -> bool:
        return self.arguments.get(name) is not None

    def exact(self, name: str) -> Term:
        """Not rounded to a narrow float, as torch takes a factor or a setting."""
        return self._promoted(self.arguments[name], rounds=False)

    def truth(self, name: str) -> Term:
        return Operands(self.arguments, torch.bool, self._term_of)[name]

    def cast(self, name: str) -> Term:
        node = self.arguments[name]
        return _converted(self._term_of(node), node.meta[VALUE].dtype, self.dtype)

    def _promoted(self, argument: Any, rounds: bool) -> Term:
        if isinstance(argument, fx.Node):
            term, own = self._term_of(argument), argument.meta[VALUE].dtype
        elif isinstance(argument, SymbolicArgument):
            term, own = Term(f"integer {word(argument)}", is_integer=True), torch.int64
        else:
            term, own = _number(argument, self.dtype), torch.float32 if self.dtype in FLOATS else self.dtype
        if self.dtype in INTEGERS and not (own is torch.bool or torch.promote_types(own, self.dtype) is self.dtype):
            raise Unsupported  # it would have to wrap round first
        return _converted(term, own, self.dtype if rounds or self.dtype not in FLOATS else torch.float32)


def _converted(term: Term, own: torch.dtype, wanted: torch.dtype) -> Term:
    """An integer that is too large for the dtype wraps round only when it is stored."""
    if own is wanted:
        return term
    if wanted is torch.bool:
        return applied("ne", term, 0)
    if wanted in FLOATS:
        return rounded(Term("to_float", (term,)) if term.is_integer else term, wanted)
    if own in FLOATS:
        raise Unsupported  # each processor has its own answer for a float that is out of range
    return term if term.is_integer else Term("truth_to_integer", (term,), is_integer=True)


def _number(number: Any, dtype: torch.dtype) -> Term:
    """Torch refuses some numbers that its dtype cannot hold, and wraps others round."""
    if not isinstance(number, int | float):
        raise Unsupported
    if dtype is torch.bool:
        return constant(bool(number))
    if dtype in INTEGERS:
        if isinstance(number, float) and not number.is_integer():
            raise Unsupported
        fits = torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    else:
        fits = not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    if not fits:
        raise Unsupported
    return constant(number, dtype in INTEGERS)
