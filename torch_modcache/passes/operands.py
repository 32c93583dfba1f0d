"""Keeps indices that are out of range, and integer divisors that are zero, away from kernels."""

from collections.abc import Callable
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.passes.operators import DIVISIONS, named_arguments, short_name

# These take (self, dim, index). The value says whether eager counts a negative index from the end.
_ALONG_A_DIMENSION = {
    **dict.fromkeys(("gather", "index_select", "index_add", "index_copy"), False),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), False),
    "index_fill": True,
}
CHECKED_OPERATORS = {"embedding", "take", "index", "index_put", "_index_put_impl", *_ALONG_A_DIMENSION, *DIVISIONS}


class OperandChecks:
    """Calls operators with each invalid operand replaced by a harmless one. `valid` gets a flag for each operand."""

    def __init__(self, call: Callable[..., Any], only_on_cpu: bool = True) -> None:
        self._call, self._only_on_cpu = call, only_on_cpu
        self.valid: list[torch.Tensor] = []

    def call(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [arg for arg in args[:2] if isinstance(arg, torch.Tensor)]
        if isinstance(operator, internals.OpOverload) and tensors and (tensors[0].is_cpu or not self._only_on_cpu):
            self._replace_operands(operator, args, kwargs)
        return self._call(operator, args, kwargs)

    def _replace_operands(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        name, source = short_name(operator), args[0]
        if name == "embedding":
            args[1] = self._index(args[1], source.shape[0], from_end=False)
        elif name == "take":
            args[1] = self._index(args[1], source.numel(), from_end=True)
        elif name in _ALONG_A_DIMENSION:
            args[2] = self._index(args[2], source.shape[args[1]] if source.ndim else 1, _ALONG_A_DIMENSION[name])
        elif name in ("index", "index_put", "_index_put_impl"):
            dim = 0
            for position, index in enumerate(args[1]):
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                if index is not None and not is_mask:
                    args[1][position] = self._index(index, source.shape[dim], from_end=True)
                dim += index.ndim if is_mask else 1
        elif name in DIVISIONS and _is_integer(source) and isinstance(args[1], torch.Tensor) and _is_integer(args[1]):
            gives_integers = name != "div" or named_arguments(operator, args, kwargs).get("rounding_mode")
            if gives_integers:
                args[1] = self._only_where(args[1] != 0, args[1], 1)

    def _index(self, index: torch.Tensor, size: int, from_end: bool) -> torch.Tensor:
        return self._only_where((index >= (-size if from_end else 0)) & (index < size), index, 0)

    def _only_where(self, valid: torch.Tensor, operand: torch.Tensor, harmless: int) -> torch.Tensor:
        self.valid.append(valid.all())
        return torch.where(valid, operand, torch.full_like(operand, harmless))


def _is_integer(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return not (operand.is_floating_point() or operand.is_complex())
    return isinstance(operand, int | torch.SymInt)
