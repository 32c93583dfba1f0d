"""Notices a change in place of a tensor that `functools.lru_cache` keeps. A plan computes such a tensor afresh."""

import gc
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from torch_modcache import internals

_first_versions = WeakIdKeyDictionary()


def tensors_kept_by(memoized: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    fx.node.map_aggregate(gc.get_referents(memoized), leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_inference()]


def has_changed_tensors(memoized: Any) -> bool:
    versions = ((tensor, internals.version(tensor)) for tensor in tensors_kept_by(memoized))
    return any(_first_versions.setdefault(tensor, version) != version for tensor, version in versions)
