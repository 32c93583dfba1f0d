"""Code with the weights built in, as OpenVINO and TensorRT need. It is made in the background, and only in memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from torch_modcache.backends.protocol import Binder
from torch_modcache.runtime import background
from torch_modcache.runtime.transfers import stamp


class StaleWeights(Exception):
    """The weights have changed since they were built in."""


class Embedded:
    def __init__(self, binder: Binder, weights: Mapping[int, torch.Tensor], sizes: Mapping[str, int]) -> None:
        """`weights` are keyed by their position among the function's arguments."""
        self._positions = list(weights)
        # Taken first, so that a change during the build makes the result stale.
        self._stamps = list(map(stamp, weights.values()))
        self.future = background.later(partial(binder, dict(weights), dict(sizes), None))

    def is_current(self, arguments: Sequence[torch.Tensor] | Mapping[int, torch.Tensor]) -> bool:
        return [stamp(arguments[position]) for position in self._positions] == self._stamps

    def function(self) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
        engine = self.future.result()

        def run(arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            if not self.is_current(arguments):
                raise StaleWeights
            return engine(arguments)

        return run
