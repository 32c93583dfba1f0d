"""Runs one call of an exact plan with the rounding that its layers would have at some precisions."""

import dataclasses
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.checking.choice import Choice, Precisions
from torch_modcache.checking.distance import Distance, Example, results_to_measure
from torch_modcache.operators.quantizing import INT4_GROUP, Weight, rounded_as_bytes, rounded_in_groups
from torch_modcache.passes.lowering import Role, Site, by_feature

_PIECE = 2**20  # numbers of a weight
_NO_FIT = 1e6  # stands for an error that is not finite, which JSON cannot hold
AtLayer = Callable[[Site, Any, list[Any], dict[str, Any]], torch.Tensor]  # takes an operator and its arguments too


class _Thread(threading.local):
    # Each with the weight that it was made of, so that no other takes that address.
    rounded: dict[Any, tuple[Weight, torch.Tensor]] | None = None


_thread = _Thread()


@contextmanager
def rounded_weights_kept() -> Iterator[None]:
    """Around the making of many plans for weights that stay as they are. It holds one small copy of each."""
    outer, _thread.rounded = _thread.rounded, {}
    try:
        yield
    finally:
        _thread.rounded = outer


class Simulation:
    def __init__(self, choice: Choice, example: Example, largest_byte: int) -> None:
        self.choice, self._example, self._largest_byte = choice, example, largest_byte
        self._sites = [{site.position: site for site in sites} for sites in choice.sites]
        self._distances: dict[tuple[str | None, ...], Distance] = {}

    @cached_property
    def exact(self) -> list[torch.Tensor]:
        return self.results(lambda _, operator, args, kwargs: operator(*args, **kwargs), {})

    def distance(self, precisions: Precisions) -> Distance:
        key = tuple(site.nearest(precisions[path]) for path, site in self.choice.site_of.items())
        if key not in self._distances:
            results = self.results(lambda site, *call: self.layer(precisions[site.path], site, *call), precisions)
            self._distances[key] = self._example.distance(results, self.exact)
        return self._distances[key]

    def choice_of(self, chosen: Precisions) -> Choice:
        error = self.distance(self.choice.narrowest).error
        return dataclasses.replace(self.choice, chosen=chosen, error_at_narrowest=min(_NO_FIT, error))

    def is_telling(self, distance: Distance) -> bool:
        """A lowered layer spreads a NaN further than the exact one does, which says nothing about its accuracy."""
        return math.isfinite(distance.error) or not any(one.isnan().any() for one in self.exact)

    def layer(self, asked: str | None, site: Site, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        role, at_x, at_weight = site.operands
        if precision := site.nearest(asked):
            args, x, weight = list(args), args[at_x], args[at_weight]
            rounded = self._rounded(by_feature(weight, role), precision)
            if role is Role.EMBEDDING:  # only the rows that it looks up are widened
                rows = (None if table is None else operator(table, *args[1:], **kwargs) for table in rounded[1:])
                return Weight(precision, *rows).widened(weight.dtype)  # type: ignore[arg-type]
            args[at_weight] = by_feature(_widened_in_pieces(rounded, weight.dtype), role)
            if precision == "int8" and x.numel():
                is_pointwise = role is Role.LINEAR or (weight[0, 0].numel() == 1 and not any(args[4]))
                args[at_x] = rounded_as_bytes(x, [1] if is_pointwise else [*range(1, x.ndim)], self._largest_byte)
            elif precision != "bf16" and role is Role.LINEAR and x.numel() and x.shape[1] % INT4_GROUP == 0:
                args[at_x] = rounded_in_groups(x)
            else:
                args[at_x] = x.to(torch.bfloat16).to(x.dtype)
        return operator(*args, **kwargs)

    def _rounded(self, weight: torch.Tensor, precision: str) -> Weight:
        kept, storage = _thread.rounded, internals.storage_address(weight)
        if kept is None or storage not in self._storages_of_weights:  # what forward makes of a weight is new each time
            return Weight.of(weight, precision)
        key = (storage, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
        if key not in kept or kept[key][0].precision != precision:
            kept[key] = Weight.of(weight, precision), weight
        return kept[key][0]

    @cached_property
    def _storages_of_weights(self) -> set[int]:
        return set(map(internals.storage_address, self._example.sources[len(self.choice.exact_plan.inputs) :]))

    def results(self, at_layer: AtLayer, precisions: Precisions) -> list[torch.Tensor]:
        """A model that returns only choices, such as classes, is measured at its last layer."""
        plan, run = self.choice.exact_plan, _Run(at_layer, precisions)
        values = self._example.values(plan, lambda position: partial(run.call, self._sites[position], count()))
        return results_to_measure(plan, values, self.choice.predicts_tokens) or run.last_layer


def _widened_in_pieces(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    """The floats of a large layer would need fresh pages, which takes longer than the arithmetic."""
    if weight.scales is None or not weight.numbers.is_cpu or weight.numbers.numel() <= _PIECE:
        return weight.widened(dtype)
    rows = max(_PIECE // weight.numbers[0].numel(), 1)
    pieces = [
        Weight(weight.precision, *pair)
        for pair in zip(weight.numbers.split(rows), weight.scales.split(rows), strict=True)
    ]
    first = pieces[0].widened(dtype)
    whole = first.new_empty(len(weight.numbers), *first.shape[1:])
    for place, piece in zip(whole.split(rows), pieces, strict=True):
        place.copy_(piece.widened(dtype))
    return whole


class _Run:
    """Calls the operators of one pass through a plan."""

    def __init__(self, at_layer: AtLayer, precisions: Precisions) -> None:
        self._at_layer, self._precisions = at_layer, precisions
        self._lowered_lately = deque[bool](maxlen=3)  # as many layers as make a query, a key and a value
        self.last_layer: list[torch.Tensor] = []

    def call(
        self,
        sites: Mapping[int, Site],
        positions: Iterator[int],
        operator: Any,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if site := sites.get(next(positions)):
            self._lowered_lately.append(bool(site.nearest(self._precisions.get(site.path))))
            self.last_layer = [self._at_layer(site, operator, args, kwargs)]
            return self.last_layer[0]
        if operator is internals.cpu_attention and any(self._lowered_lately):
            args = [*(one.to(torch.bfloat16).to(one.dtype) for one in args[:3]), *args[3:]]
        return operator(*args, **kwargs)
