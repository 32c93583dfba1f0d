"""The sizes of a streak's coming tokens.

They are worked out many at a time, since after a token's weights that code is cold and takes several times as long.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from torch_modcache.executor.growing import lengths_after
from torch_modcache.plan.plan import Layout, Plan

_MOST_TOKENS = 32


class TokenSizes(NamedTuple):
    sizes: dict[str, int]
    lengths: list[int]  # of the caches after this token
    next_layouts: dict[int, Layout]  # by the position of the input


class Forecast:
    """It takes the caches to grow as planned, and every other input to keep its layout until it is told otherwise."""

    def __init__(self, plan: Plan, inputs: Sequence[torch.Tensor], replaceable: Collection[int]) -> None:
        measured = {*plan.distinct_inputs, *replaceable, *(group[0].input for group in plan.appends_alike)}
        self._plan, self._layouts = plan, {position: _layout_of(inputs[position]) for position in sorted(measured)}
        self._growing = [[append for append in group if append.input in measured] for group in plan.appends_alike]
        self._coming = deque[TokenSizes]()
        self._reach = 1  # in tokens. It doubles for as long as the forecast holds.

    def note_replacement(self, position: int, tensor: torch.Tensor) -> None:
        self._layouts[position], self._reach = _layout_of(tensor), 1
        self._coming.clear()

    def next_token(self) -> TokenSizes | None:
        """None if the plan does not cover it."""
        if not (self._coming or self._look_ahead()):
            return None
        token = self._coming.popleft()
        self._layouts = token.next_layouts
        return token

    def _look_ahead(self) -> bool:
        layouts = self._layouts
        while len(self._coming) < self._reach and (sizes := self._plan.sizes_among(layouts.items())) is not None:
            layouts, lengths = dict(layouts), lengths_after(self._plan, sizes)
            for appends, length in zip(self._growing, lengths, strict=True):
                for append in appends:
                    shape, strides = layouts[append.input]
                    layouts[append.input] = (*shape[: append.dim], length, *shape[append.dim + 1 :]), strides
            self._coming.append(TokenSizes(sizes, lengths, layouts))
        self._reach = min(2 * self._reach, _MOST_TOKENS)
        return bool(self._coming)


def _layout_of(tensor: torch.Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride()
