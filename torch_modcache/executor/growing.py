"""Key/value caches with room to grow, so that a token writes its own rows and copies no others.

Rows go only where no tensor looks yet, and only after every subgraph has succeeded.
"""

import weakref
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.guards.call import EarlierCalls
from torch_modcache.native.growing_cache import CachesOfACall, GrowingCache
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.plan import Append, Plan


class _Buffer:
    """The library's buffer, with the tensors that Python has of it."""

    def __init__(self, tensors: Sequence[torch.Tensor], dim: int) -> None:
        self.cache, self._storage = GrowingCache(tensors, dim), 0
        self.tensors: Sequence[torch.Tensor] = ()
        self._earlier: list[weakref.ref[torch.Tensor]] = []
        self.take_views()

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """One that has been given other `data` no longer uses the storage."""
        return len(tensors) == len(self.tensors) and all(map(is_, tensors, self.tensors)) and self._other_users() >= 0

    def release_earlier(self) -> bool:
        """Those from before the latest rows. False: somebody holds further views, which cannot be found."""
        earlier, self._earlier = self._earlier, []
        if not earlier or (others := self._other_users()) <= 0:
            return True
        if others > sum(reference() is not None for reference in earlier):
            return False
        _give_own_memory(earlier)
        return True

    def release(self) -> None:
        references, self.tensors = list(map(weakref.ref, self.tensors)), ()
        _give_own_memory(references)

    def _other_users(self) -> int:
        return int(internals.storage_use_count(self._storage)) - self._own_users

    def take_views(self) -> None:
        self._stacked, earlier = self.cache.stacked(), list(map(weakref.ref, self.tensors))
        with internals.BelowAutogradViews():  # or autograd would keep the buffer alive for a released tensor
            self.tensors = self._stacked.unbind()
        if (storage := internals.storage_address(self._stacked)) != self._storage:  # it is new, or has moved
            # Python's object for a storage counts as a user, so it must exist before anyone else asks for it.
            self._storage_object = self._stacked.untyped_storage()
            self._storage, self._own_users, earlier = storage, internals.storage_use_count(storage), []
        self._earlier = earlier


def _give_own_memory(references: list[weakref.ref[torch.Tensor]]) -> None:
    """To the tensors that somebody still holds, in the plain model's layout."""
    for reference in references:
        if (tensor := reference()) is not None:
            tensor.data = tensor.clone(memory_format=torch.contiguous_format)


class GrowingCaches:
    """Those of one call of `generate`."""

    def __init__(self, is_exposed: bool = False, is_the_users: bool = False) -> None:
        """`is_exposed`: the user's code works on the cache between tokens, so it must be as in eager then.

        `is_the_users`: it was passed in, so that code could.
        """
        self._buffers: dict[int, _Buffer] = {}  # by the position of the first of its tensors among a call's
        self.is_exposed, self.is_the_users = is_exposed, is_the_users
        self.earlier_calls = EarlierCalls()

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

    def for_library(self, plan: Plan) -> CachesOfACall:
        return CachesOfACall([self._buffers[group[0].input].cache for group in plan.appends_alike])

    def append(self, plan: Plan, outputs: list[torch.Tensor], lengths: Sequence[int]) -> None:
        """The rows that are among the plan's outputs. The `lengths` are from `lengths_after`."""
        for group, length in zip(plan.appends_alike, lengths, strict=True):
            self._buffers[group[0].input].cache.append([outputs[append.output] for append in group], length)

    def take_views(self, plan: Plan) -> None:
        """Until then, Python's tensors lack the new rows."""
        for group in plan.appends_alike:
            self._buffers[group[0].input].take_views()

    def tensors_of(self, group: list[Append]) -> Sequence[torch.Tensor]:
        return self._buffers[group[0].input].tensors

    def part_from_earlier_tokens(self) -> None:
        """After forward. As in eager, a write to the cache must not change what was kept of it, or the reverse."""
        self.is_exposed |= not all(buffer.release_earlier() for buffer in self._buffers.values())
        if self.is_exposed:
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


def lengths_after(plan: Plan, sizes: Mapping[str, int]) -> list[int]:
    """Of each group of growing tensors, once a call has added its rows."""
    return [evaluate(group[0].length, sizes) for group in plan.appends_alike]


def laid_out_by_copying(plan: Plan, inputs: list[torch.Tensor], sizes: Mapping[str, int]) -> list[torch.Tensor]:
    return [plan.inputs[n].laid_out(one, sizes) if n in plan.growing else one for n, one in enumerate(inputs)]


def put_in_grown(
    plan: Plan, values: list[Any], results: list[torch.Tensor], sizes: Mapping[str, int], caches: GrowingCaches | None
) -> None:
    """Puts the grown tensors in place of the rows among the `results`. Without `caches` they are copies."""
    for group in plan.appends_alike:
        if caches:
            grown = caches.tensors_of(group)
        else:
            dim, length = group[0].dim, evaluate(group[0].length, sizes)
            joined = (torch.cat([values[one.input], results[one.output]], dim) for one in group)
            grown = [tensor.contiguous().narrow(dim, tensor.shape[dim] - length, length) for tensor in joined]
        for append, tensor in zip(group, grown, strict=True):
            results[append.output] = tensor
