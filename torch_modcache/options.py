"""The arguments of `wrap`, as they were given. `compiler/targets.py` looks up the names in them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

Cache = str | os.PathLike[str] | Literal[False] | None
Devices = str | torch.device | Sequence[str | torch.device] | None
Precision = str | Mapping[str, str | None] | None
PRECISIONS = ("bf16", "int8", "int4")


@dataclass(frozen=True)
class Options:
    """Plain data, because it is pickled with the wrapper and may be opened on another machine."""

    backend: str | Mapping[str, str] = "auto"
    cache: Cache = None
    freeze: bool = False
    background: bool = True
    strict: bool = False
    devices: Devices = None
    placement: Mapping[str, str | torch.device] | None = None
    memory: Mapping[str, int | str] | None = None
    check: bool = False
    dynamic: bool = False
    cached_only: bool = False
    precision: Precision = None

    def __post_init__(self) -> None:
        if not (self.cache is None or self.cache is False or isinstance(self.cache, str | os.PathLike)):
            raise TypeError(f"cache must be a folder, a URL, None or False, not {self.cache!r}")
        if self.cache == "":
            raise ValueError("cache must be a folder or a URL, not an empty text")
        for name in self.precision.values() if isinstance(self.precision, Mapping) else [self.precision]:
            if name is not None and name not in PRECISIONS:
                raise ValueError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
        if self.precision:
            object.__setattr__(self, "freeze", True)
        for name in ("placement", "memory"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise TypeError(f"{name} must be a dict, not {getattr(self, name)!r}")
