"""The arguments of `wrap`, checked once."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from torch_modcache.backends import Backend, find_backend
from torch_modcache.cache.store import default_folder

Cache = str | os.PathLike[str] | Literal[False] | None


@dataclass(frozen=True)
class Options:
    backend: str | Mapping[str, str] = "auto"
    cache: Cache = None
    freeze: bool = False
    background: bool = True
    strict: bool = False

    def __post_init__(self) -> None:
        names = self.backend.values() if isinstance(self.backend, Mapping) else [self.backend]
        for name in names:
            if name != "auto":
                find_backend(name)
        if not (self.cache is None or self.cache is False or isinstance(self.cache, str | os.PathLike)):
            raise TypeError(f"cache must be a folder, None or False, not {self.cache!r}")
        if isinstance(self.cache, str) and (not self.cache or "://" in self.cache):
            raise ValueError(f"cache must be a folder on this machine, not {self.cache!r}")

    def cache_folder(self) -> Path | None:
        return None if self.cache is False else Path(self.cache or default_folder())

    def backends_for(self, device: str) -> list[Backend]:
        """In order of preference."""
        name = self.backend
        if isinstance(name, Mapping):
            name = name.get(device) or name.get(device.partition(":")[0], "auto")
        if name != "auto":
            return [find_backend(name)]
        has_aoti = torch.device(device).type in ("cpu", "cuda")
        return [find_backend(name) for name in (("inductor", "torchscript") if has_aoti else ("compile",))]
