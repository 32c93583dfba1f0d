"""What frozen code needs of its weights, worked out on its first call and again after they have changed."""

from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch

from torch_modcache.executor.staleness import Watch, stamps
from torch_modcache.guards import generating
from torch_modcache.plan.graph import Function
from torch_modcache.plan.preparation import Preparation


class PreparedWeights:
    """They live for as long as a route that uses them. Plans for other sizes share them."""

    _shared: ClassVar["WeakValueDictionary[Any, PreparedWeights]"] = WeakValueDictionary()

    def __init__(self, preparation: Preparation, weights: list[torch.Tensor]) -> None:
        self.watch = Watch(weights)
        self.tensors = preparation.prepare(weights)

    @classmethod
    def of(cls, preparation: Preparation, weights: list[torch.Tensor]) -> "PreparedWeights":
        key = (preparation.graph.digest, *stamps(weights))
        if (prepared := cls._shared.get(key)) is None:
            prepared = cls._shared[key] = cls(preparation, weights)
        return prepared


class Frozen:
    def __init__(self, function: Function, preparation: Preparation) -> None:
        self.function, self._preparation = function, preparation
        self._prepared: PreparedWeights | None = None
        self._generation: int | None = None

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        preparation, prepared = self._preparation, self._prepared
        weights = [arguments[position] for position in preparation.reads]
        # Of one `generate`, only the first token pays for the whole test.
        generation = caches.number if (caches := generating.current.caches) else None
        is_later_token = generation is not None and generation == self._generation
        if not (prepared and (Watch.has_same_versions if is_later_token else Watch.holds_for)(prepared.watch, weights)):
            prepared = self._prepared = None  # first, so that memory never holds both
            prepared = self._prepared = PreparedWeights.of(preparation, weights)
        self._generation = generation
        return self.function([*[arguments[position] for position in preparation.keeps], *prepared.tensors])
