"""Key/value caches with room to grow, so that a token writes its own rows and copies no others.

Rows go only where no tensor looks yet, and only after every subgraph has succeeded.
"""

import weakref
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.plan import Append, Plan

_FEWEST_SPARE_ROWS = 64


class _Buffer:
    """Holds several tensors that are alike, each with its growing dimension outermost."""

    def __init__(self, tensors: Sequence[torch.Tensor], dim: int, spare: int = 0) -> None:
        first = tensors[0]
        self._dim, self._start, self._stop = dim + 1, 0, first.shape[dim]
        capacity = self._stop + max(self._stop // 2, spare, _FEWEST_SPARE_ROWS)
        memory = first.new_empty(len(tensors), capacity, *first.shape[:dim], *first.shape[dim + 1 :])
        self._memory = memory.movedim(1, self._dim)
        self.tensors = self._views()
        self._own_users = self._users() - len(self.tensors)
        self._earlier: list[weakref.ref[torch.Tensor]] = []
        for view, tensor in zip(self.tensors, tensors, strict=True):
            view.copy_(tensor)

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        return len(tensors) == len(self.tensors) and all(map(is_, tensors, self.tensors))

    def has_room(self, count: int) -> bool:
        return self._stop + count <= self._memory.shape[self._dim]

    def append(self, rows: list[torch.Tensor], length: int) -> None:
        count = rows[0].shape[self._dim - 1]
        self._memory.narrow(self._dim, self._stop, count).copy_(torch.stack(rows))
        self._stop += count
        self._start = self._stop - length
        self._earlier, self.tensors = list(map(weakref.ref, self.tensors)), self._views()

    def release_earlier(self) -> bool:
        """Those from before the latest rows. False: somebody holds further views, which cannot be found."""
        earlier, self._earlier = self._earlier, []
        if not earlier or not (others := self._users() - self._own_users - len(self.tensors)):
            return True
        if others > sum(reference() is not None for reference in earlier):
            return False
        _give_own_memory(earlier)
        return True

    def release(self) -> None:
        references, self.tensors = list(map(weakref.ref, self.tensors)), ()
        _give_own_memory(references)

    def _users(self) -> int:
        return int(internals.storage_use_count(internals.storage_address(self._memory)))

    def _views(self) -> Sequence[torch.Tensor]:
        with internals.BelowAutogradViews():  # or autograd would keep the buffer alive for a released tensor
            return self._memory.narrow(self._dim, self._start, self._stop - self._start).unbind()


def _give_own_memory(references: list[weakref.ref[torch.Tensor]]) -> None:
    """To the tensors that somebody still holds, in the plain model's layout."""
    for reference in references:
        if (tensor := reference()) is not None:
            tensor.data = tensor.clone(memory_format=torch.contiguous_format)


class GrowingCaches:
    """Those of one call of `generate`."""

    def __init__(self, is_exposed: bool = False) -> None:
        """`is_exposed`: the user's code works on the cache between tokens, so it must be as in eager then."""
        self._buffers: dict[int, _Buffer] = {}  # by the position of the first of its tensors among a call's
        self._is_exposed = is_exposed

    def laid_out(self, plan: Plan, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs, with those that grow in buffers. One that is new, or has been reordered or cropped, is copied."""
        inputs = list(inputs)
        for group in plan.appends_alike:
            tensors = [inputs[append.input] for append in group]
            buffer = self._buffers.get(group[0].input)
            if not (buffer and buffer.holds(tensors)):
                for append, view in zip(group, self._replace(group, tensors).tensors, strict=True):
                    inputs[append.input] = view
        return inputs

    def append(self, group: list[Append], rows: list[torch.Tensor], length: int) -> Sequence[torch.Tensor]:
        buffer, count = self._buffers[group[0].input], rows[0].shape[group[0].dim]
        if not buffer.has_room(count):
            buffer = self._buffers[group[0].input] = _Buffer(buffer.tensors, group[0].dim, count)
        buffer.append(rows, length)
        return buffer.tensors

    def part_from_earlier_tokens(self) -> None:
        """After forward. As in eager, a write to the cache must not change what was kept of it, or the reverse."""
        self._is_exposed |= not all(buffer.release_earlier() for buffer in self._buffers.values())
        if self._is_exposed:
            self.release()

    def release(self) -> bool:
        """Returns whether there was anything to release."""
        buffers, self._buffers = self._buffers, {}
        for buffer in buffers.values():
            buffer.release()
        return bool(buffers)

    def _replace(self, group: list[Append], tensors: list[torch.Tensor]) -> _Buffer:
        if old := self._buffers.get(group[0].input):
            old.release()
        new = self._buffers[group[0].input] = _Buffer(tensors, group[0].dim)
        return new


def laid_out_by_copying(plan: Plan, inputs: list[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
    return [plan.inputs[n].laid_out(one, sizes) if n in plan.growing else one for n, one in enumerate(inputs)]


def append_rows(
    plan: Plan, values: list[Any], results: list[torch.Tensor], sizes: Mapping[str, int], caches: GrowingCaches | None
) -> None:
    """Puts the grown tensors in place of the rows among the `results`. Without `caches` they are copies."""
    for group in plan.appends_alike:
        rows, dim, length = [results[one.output] for one in group], group[0].dim, evaluate(group[0].length, sizes)
        if caches:
            grown = caches.append(group, rows, length)
        else:
            joined = (torch.cat([values[one.input], new], dim) for one, new in zip(group, rows, strict=True))
            grown = [tensor.contiguous().narrow(dim, tensor.shape[dim] - length, length) for tensor in joined]
        for append, tensor in zip(group, grown, strict=True):
            results[append.output] = tensor
