"""Torch's hooks that work a weight out before each call: those of weight_norm, spectral_norm and pruning.

They are traced with the model. The attribute that each one sets is a result, so no guard watches it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from torch_modcache import internals
from torch_modcache.process.patches import undone_afterwards


def is_weight_hook(hook: Any) -> bool:
    return isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod)


class DerivedWeight(NamedTuple):
    module: torch.nn.Module
    hook: Any

    @property
    def name(self) -> str:
        return str(getattr(self.hook, internals.PRUNED_NAME, None) or self.hook.name)

    def refresh(self) -> None:
        """After a compiled call, this leaves the attribute as an eager call would have."""
        if isinstance(self.hook, SpectralNorm):  # the plan has done the power iteration
            setattr(self.module, self.name, self.hook.compute_weight(self.module, do_power_iteration=False))
        else:
            self.hook(self.module, ())


def derived_weights(module: torch.nn.Module) -> list[DerivedWeight]:
    hooks = vars(module)[internals.FORWARD_PRE_HOOKS]
    return [DerivedWeight(module, hook) for hook in hooks.values() if is_weight_hook(hook)] if hooks else []


@contextmanager
def attributes_kept(weights: list[DerivedWeight]) -> Iterator[None]:
    """Around a trace, which would leave tensors without data in them."""
    before = [getattr(weight.module, weight.name) for weight in weights]

    def restore() -> None:
        for weight, tensor in zip(weights, before, strict=True):
            setattr(weight.module, weight.name, tensor)

    with undone_afterwards(restore):
        yield
