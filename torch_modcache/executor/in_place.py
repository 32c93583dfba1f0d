"""Runs partial writes on the buffer itself, and remembers what they replace, so that a failed call can be undone."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torch_modcache.passes.operators import short_name
from torch_modcache.passes.partial_writes import BY_ELEMENTS, BY_ROWS, VIEWS
from torch_modcache.plan.interpreter import Interpreter

aten = torch.ops.aten


class InPlaceWrites:
    """Those of one call."""

    def __init__(self) -> None:
        self._undoers: list[Callable[[], Any]] = []

    def run(self, subgraph: Interpreter, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """It makes all of the subgraph's writes or none, so it can be tried again."""
        earlier = len(self._undoers)
        try:
            return subgraph(arguments, self._call)
        except BaseException:
            self.undo(earlier)
            raise

    def undo(self, keep: int = 0) -> None:
        while len(self._undoers) > keep:
            with contextlib.suppress(RuntimeError):  # a lost device has taken the buffer with it
                self._undoers.pop()()

    def _call(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if operator in VIEWS:
            part, new = VIEWS[operator](args[0], *args[2:], **kwargs), args[1]
            if (part.data_ptr(), part.stride()) != (new.data_ptr(), new.stride()):  # else an inner write has done it
                self._undoers.append(partial(part.copy_, part.clone()))
                part.copy_(_apart_from(part, new))
            return args[0]
        if operator in BY_ROWS:
            buffer, dim, index = args[:3]
            self._undoers.append(partial(buffer.index_copy_, dim, *_rows_of(buffer, dim, index, operator)))
        elif operator in BY_ELEMENTS:
            buffer, dim, index = args[:3]
            self._undoers.append(partial(buffer.scatter_, dim, index, buffer.gather(dim, index)))
        elif operator is aten.index_put.default:
            buffer, indices = args[:2]
            self._undoers.append(partial(aten.index_put_, buffer, indices, aten.index(buffer, indices)))
        else:
            return operator(*args, **kwargs)
        others = [_apart_from(buffer, one) for one in args[1:]]
        return getattr(aten, f"{short_name(operator)}_")(buffer, *others, **kwargs)


def _rows_of(buffer: torch.Tensor, dim: int, index: torch.Tensor, operator: Any) -> tuple[torch.Tensor, torch.Tensor]:
    index = index.long().flatten()
    if operator is aten.index_fill.int_Scalar:  # which counts a negative index from the end
        index = index.where(index >= 0, index + buffer.shape[dim])
    return index, buffer.index_select(dim, index)


def _apart_from(buffer: torch.Tensor, operand: Any) -> Any:
    is_shared = isinstance(operand, torch.Tensor) and operand.untyped_storage() is buffer.untyped_storage()
    return operand.clone() if is_shared else operand
