"""The prefixes that DataParallel, DistributedDataParallel and torch.compile put before the names of weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.errors import ModcacheError

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def without_prefixes(state: Mapping[str, Any], others: Iterable[str] = ()) -> dict[str, Any]:
    """For a state_dict whose model is not at hand. `others` are removed from the names that have them."""
    names = [
        ".".join(part for part in name.split(".") if part != internals.COMPILED_CHILD)
        if isinstance(name, str)
        else name
        for name in state
    ]
    for prefix in ("", *others):
        prefix = f"{prefix.removesuffix('.')}." if prefix else ""
        if prefix and not any(str(name).startswith(prefix) for name in names):
            raise ModcacheError(f"no name starts with {prefix}; the first is {names[0]}")
        names = [name.removeprefix(prefix) if isinstance(name, str) else name for name in names]
        while names and all(isinstance(name, str) and name.startswith("module.") for name in names):
            names = [name.removeprefix("module.") for name in names]
    if len(set(names)) < len(names):
        raise ModcacheError("without their prefixes two entries have the same name; pass --keep-prefixes")
    return dict(zip(names, state.values(), strict=True))


def plain_name(model: torch.nn.Module, name: str) -> str:
    """As it would be with no such wrapper anywhere in the model."""
    kept, module = [], model
    for part in name.split("."):
        if not (part == internals.COMPILED_CHILD or (part == "module" and isinstance(module, _PARALLEL))):
            kept.append(part)
        module = child if isinstance(child := getattr(module, part, None), torch.nn.Module) else module
    return ".".join(kept)
