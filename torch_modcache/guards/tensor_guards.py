"""Tells whether tensors still have their dtypes, devices and layouts, whichever of torch's modes the asker is in."""

from collections.abc import Sequence

import torch

from torch_modcache import internals


class TensorGuards:
    """Torch's own check also fails once inference mode or autocast differs from when it was made.

    A call's modes are in its signature, and guards are also asked outside any call, as by `wait`.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tuple(tensors)
        self._check = internals.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._dispatch_keys = internals.included_dispatch_keys(), internals.excluded_dispatch_keys()

    def hold(self) -> bool:
        if self._check(*self._tensors):
            return True
        with internals.ForceDispatchKeys(*self._dispatch_keys):
            return bool(self._check(*self._tensors))
