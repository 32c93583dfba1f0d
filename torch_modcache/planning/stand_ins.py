"""Runs the plain model on other tensors than its own, in one thread, without touching the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_modcache.capture.flow import one_kind_of_checkpoint
from torch_modcache.guards import watcher


class StandIns(TorchFunctionMode):
    """Swaps each weight for its stand-in as it reaches a torch function.

    So the run changes no buffer, fires no hook of a weight, and adds to no weight's gradient.
    """

    def __init__(self, originals: Sequence[torch.Tensor], stand_ins: Sequence[torch.Tensor]) -> None:
        super().__init__()
        pairs = [(old, new) for old, new in zip(originals, stand_ins, strict=True) if old is not new]
        self._stand_ins = {id(old): new for old, new in pairs}
        self._originals = {id(new): old for old, new in pairs}

    def __bool__(self) -> bool:
        return bool(self._stand_ins)

    def of(self, value: Any) -> Any:
        if type(value) is tuple or type(value) is list:
            return type(value)(map(self.of, value))
        return self._stand_ins.get(id(value), value)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*self.of(args), **{name: self.of(value) for name, value in (kwargs or {}).items()})
        return self._originals.get(id(result), result)  # or `self.total += x` would put the stand-in into the model

    @contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        # Torch's attention modules leave their fast path under any mode, so none is entered without need.
        with (
            watcher.running_plainly(),
            one_kind_of_checkpoint() if torch.is_grad_enabled() else nullcontext(),
            self if self else nullcontext(),
        ):
            yield
