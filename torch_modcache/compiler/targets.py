"""The devices and back ends that the options of `wrap` name."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from torch_modcache.backends import BaseBackend, resolve_backend
from torch_modcache.cache.disk import parse_size
from torch_modcache.devices import Device, best_present, find_device
from torch_modcache.native.library import VARIANT_VARIABLE, why_missing
from torch_modcache.options import Options


def require_known_targets(options: Options) -> None:
    """Raises ValueError for a name that is unknown, or a back end that fits none of its devices."""
    if os.environ.get(VARIANT_VARIABLE):
        why_missing()  # which loads the library. Later, its error would only make calls run eagerly.
    order = device_order(options)
    if options.devices is not None and not order:
        raise ValueError("devices is empty; pass None to compute where the weights are")
    named = [*order, *pinned_devices(options).values()]
    memory_budgets(options)
    if isinstance(options.backend, Mapping):
        for device, name in options.backend.items():
            _require_fit(name, [find_device(device)])
    else:
        _require_fit(options.backend, named or [find_device("cpu"), find_device("cuda")])


def _require_fit(name: str, devices: list[Device]) -> None:
    if embeds_weights(name) and not any(resolve_backend(name).serves(device.target) for device in devices):
        names = ", ".join(device.name for device in devices)
        raise ValueError(f"the back end {name} does not run on {names}; name one of its devices in `devices`")


def embeds_weights(backend_name: str) -> bool:
    return backend_name != "auto" and resolve_backend(backend_name).embeds_weights


def named_backends_that_embed_weights(options: Options) -> list[str]:
    named = options.backend.values() if isinstance(options.backend, Mapping) else [options.backend]
    return sorted(filter(embeds_weights, named))


def for_training(options: Options) -> Options:
    """Without the devices and back ends whose code holds the weights."""
    backend = options.backend
    if isinstance(backend, Mapping):
        backend = {device: name for device, name in backend.items() if not embeds_weights(name)}
    elif embeds_weights(backend):
        backend = "auto"
    devices = [device.name for device in device_order(options) if device.runs_torch]
    placement = {pattern: device.name for pattern, device in pinned_devices(options).items() if device.runs_torch}
    return replace(
        options, backend=backend, freeze=False, precision=None, devices=devices or None, placement=placement or None
    )


def why_kernels_are_missing(options: Options, tensors: Iterable[torch.Tensor]) -> str | None:
    """If a model with these tensors should run on them. Without them, a lowered precision costs time."""
    if not (reason := why_missing()):
        return None
    homes = {tensor.device for tensor in tensors if not tensor.is_meta}
    devices = [*(device_order(options)[:1] or map(find_device, homes)), *pinned_devices(options).values()]
    wants_them = any(one.target == "cpu" and backends_for(options, one)[0].name == "native" for one in devices)
    return reason if wants_them else None


def device_order(options: Options) -> list[Device]:
    names = options.devices or []
    if isinstance(names, str | torch.device):
        names = best_present() if names == "auto" else [names]
    return list(dict.fromkeys(map(find_device, names)))


def pinned_devices(options: Options) -> dict[str, Device]:
    return {pattern: find_device(name) for pattern, name in (options.placement or {}).items()}


def memory_budgets(options: Options) -> dict[str, int]:
    return {find_device(name).name: parse_size(str(size)) for name, size in (options.memory or {}).items()}


def backends_for(options: Options, device: Device) -> list[BaseBackend]:
    """In order of preference. One name for all devices applies to those that it can serve."""
    name = options.backend
    if isinstance(name, Mapping):
        given = {str(key): value for key, value in name.items()}
        name = given.get(device.name) or given.get(device.name.partition(":")[0], "auto")
    if name != "auto" and can_serve(backend := resolve_backend(name), device):
        return [backend]
    return [resolve_backend(name) for name in device.backends]


def can_serve(backend: BaseBackend, device: Device) -> bool:
    return backend.serves(device.target) and (backend.embeds_weights or device.runs_torch)
