"""The arguments of `wrap`, checked once."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from torch_modcache.backends import Backend, find_backend
from torch_modcache.backends.protocol import embeds_weights
from torch_modcache.cache.shared import SharedStore, is_url
from torch_modcache.cache.store import DiskStore, configured_limit, default_folder, parse_size
from torch_modcache.devices import Device, best_present, find_device

Cache = str | os.PathLike[str] | Literal[False] | None
Devices = str | torch.device | Sequence[str | torch.device] | None


@dataclass(frozen=True)
class Options:
    """Holds the arguments as they were given, since it is pickled with the wrapper and may open on another machine."""

    backend: str | Mapping[str, str] = "auto"
    cache: Cache = None
    freeze: bool = False
    background: bool = True
    strict: bool = False
    devices: Devices = None
    placement: Mapping[str, str | torch.device] | None = None
    memory: Mapping[str, int | str] | None = None
    check: bool = False

    def __post_init__(self) -> None:
        if not (self.cache is None or self.cache is False or isinstance(self.cache, str | os.PathLike)):
            raise TypeError(f"cache must be a folder, a URL, None or False, not {self.cache!r}")
        if self.cache == "":
            raise ValueError("cache must be a folder or a URL, not an empty text")
        for name in ("placement", "memory"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise TypeError(f"{name} must be a dict, not {getattr(self, name)!r}")
        if self.devices is not None and not self.order():
            raise ValueError("devices is empty; pass None to compute where the weights are")
        self.pins()
        self.budgets()
        if isinstance(self.backend, Mapping):
            for device, name in self.backend.items():
                self._require_fit(name, [find_device(device)])
        else:
            named = [*self.order(), *self.pins().values()]
            self._require_fit(self.backend, named or [find_device("cpu"), find_device("cuda")])

    def _require_fit(self, name: str, devices: list[Device]) -> None:
        if name == "auto":
            return
        backend = find_backend(name)
        if embeds_weights(backend) and not any(backend.serves(device.target) for device in devices):
            names = ", ".join(device.name for device in devices)
            raise ValueError(f"the back end {name} does not run on {names}; name one of its devices in `devices`")

    def for_training(self) -> "Options":
        """Without the devices and back ends whose code holds the weights."""

        def is_live(name: str) -> bool:
            return name == "auto" or not embeds_weights(find_backend(name))

        backend = self.backend
        if isinstance(backend, Mapping):
            backend = {device: name for device, name in backend.items() if is_live(name)}
        return replace(
            self,
            backend=backend if isinstance(backend, Mapping) or is_live(backend) else "auto",
            freeze=False,
            devices=[device.name for device in self.order() if device.runs_torch] or None,
            placement={pattern: device.name for pattern, device in self.pins().items() if device.runs_torch} or None,
        )

    def store(self, on_problem: Callable[[str], None]) -> DiskStore | None:
        if self.cache is False:
            return None
        if is_url(self.cache):
            return SharedStore(str(self.cache), default_folder(), configured_limit(), on_problem)
        return DiskStore(Path(self.cache or default_folder()), configured_limit(), on_problem)

    def order(self) -> list[Device]:
        names = best_present() if isinstance(self.devices, str) and self.devices == "auto" else self.devices or []
        return list(dict.fromkeys(map(find_device, [names] if isinstance(names, str | torch.device) else names)))

    def pins(self) -> dict[str, Device]:
        return {pattern: find_device(name) for pattern, name in (self.placement or {}).items()}

    def budgets(self) -> dict[str, int]:
        return {find_device(name).name: parse_size(str(size)) for name, size in (self.memory or {}).items()}

    def backends_for(self, device: Device) -> list[Backend]:
        """In order of preference. One name for all devices applies to those that it can serve."""
        name = self.backend
        if isinstance(name, Mapping):
            given = {str(key): value for key, value in name.items()}
            name = given.get(device.name) or given.get(device.name.partition(":")[0], "auto")
        if name != "auto":
            backend = find_backend(name)
            if backend.serves(device.target) if embeds_weights(backend) else device.runs_torch:
                return [backend]
        return [find_backend(name) for name in device.backends]
