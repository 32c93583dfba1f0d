"""The key/value cache of one row, and of rows that share a batch. There they end together, with padding before them."""

import math
from collections.abc import Mapping, Sequence

import torch

from torch_modcache.generation.stepping import PackedStep
from torch_modcache.generation.steps import TOKEN, is_of_the_cache
from torch_modcache.plan.expressions import evaluate

Cache = Mapping[str, torch.Tensor]


class CacheLayout:
    def __init__(self, steps: list[PackedStep]) -> None:
        self._dims: dict[str, int] = {}  # along which each tensor grows
        self.bytes_for_a_token = 0
        self.only_grows = any(step.stage == TOKEN for step in steps)  # with nothing else in it, such as a state
        for step in (step for step in steps if step.stage == TOKEN):
            plan = step.plan.router.plan
            dims = {step.feeds[append.input]: append.dim for append in plan.appends}
            self.only_grows &= dims.keys() == set(filter(is_of_the_cache, step.feeds)) and self._dims in ({}, dims)
            self._dims, self.bytes_for_a_token = dims, 0
            for append in plan.appends:
                spec = plan.inputs[append.input]
                sizes = (size for dim, size in enumerate(spec.shape) if dim not in (0, append.dim))
                count = math.prod(evaluate(size, plan.examples) for size in sizes)
                self.bytes_for_a_token += count * getattr(torch, spec.dtype).itemsize

    def joined(self, caches: Sequence[Cache]) -> Cache:
        """Each of the caches has one row."""
        if len(caches) == 1:
            return caches[0]
        batch = {}
        for name, dim in self._dims.items():
            tensors = [cache[name] for cache in caches]
            shape = [len(tensors), *max(tensors, key=lambda tensor: tensor.shape[dim]).shape[1:]]
            # Zeros, since a NaN would pass through the mask. A growing cache has the tokens outermost too.
            batch[name] = tensors[0].new_zeros(shape[dim], *shape[:dim], *shape[dim + 1 :]).movedim(0, dim)
            for place, tensor in zip(batch[name].split(1), tensors, strict=True):
                place.narrow(dim, shape[dim] - tensor.shape[dim], tensor.shape[dim]).copy_(tensor)
        return batch

    def row_of(self, batch: Cache, row: int, length: int) -> Cache:
        """Views. A layer with a sliding window has fewer than `length` tokens."""
        views = {}
        for name, dim in self._dims.items():
            kept = min(length, held := batch[name].shape[dim])
            views[name] = batch[name][row : row + 1].narrow(dim, held - kept, kept)
        return views

    def beginning_of(self, cache: Cache, length: int, kept: int) -> Cache | None:
        """As it was after `kept` of its `length` tokens. None: a sliding window has dropped some of those."""
        if kept == length:
            return cache
        if any(cache[name].shape[dim] != length for name, dim in self._dims.items()):
            return None
        return {name: cache[name].narrow(dim, 0, kept) for name, dim in self._dims.items()}
