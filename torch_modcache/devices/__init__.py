"""What devices exist, how much room they have, and whether they are healthy."""

import re

import torch

from torch_modcache.devices import openvino
from torch_modcache.devices.device import Device, DeviceFault
from torch_modcache.devices.onnx.device import OnnxDevice
from torch_modcache.devices.onnx.stacks import STACKS
from torch_modcache.devices.torch_device import TorchDevice
from torch_modcache.plugins import load_plugin, plugin_names
from torch_modcache.process.concurrency import new_lock

__all__ = [
    "Device",
    "DeviceFault",
    "best_present",
    "device_names",
    "disable",
    "enable",
    "find_device",
    "register_device",
    "unregister_device",
]

ENTRY_POINTS = "torch_modcache.devices"
_OPENVINO_NAME = re.compile(rf"{openvino.PREFIX}((?:{'|'.join(openvino.KINDS)})(?:\.\d+)?)")
_TORCH_NAME = re.compile(r"([a-z]+)(?::(\d+))?")

_lock = new_lock()
_devices: dict[str, Device] = {}


def register_device(device: Device) -> None:
    """Makes `wrap(model, devices=[device.name])` work. Such a device is never chosen automatically."""
    if not isinstance(device, Device):
        raise TypeError(f"{device!r} is not a torch_modcache.devices.Device")
    with _lock:
        if device.name in _devices or _built_in(device.name):
            raise ValueError(f"there already is a device named {device.name!r}")
        _devices[device.name] = device


def unregister_device(device: Device) -> None:
    with _lock:
        del _devices[device.name]
    device.health.set_absence("it has been unregistered")


def find_device(name: str | torch.device) -> Device:
    name = str(name)
    with _lock:
        if name not in _devices:
            device = _built_in(name) or load_plugin(ENTRY_POINTS, name)
            if device is None:
                raise ValueError(f"unknown device {name!r}; choose from {', '.join(device_names())}")
            _devices[name] = _devices.setdefault(device.name, device)
            _ = _devices[name].health  # made once, under the lock
        return _devices[name]


def device_names() -> list[str]:
    """Absent devices are listed too: naming one is no error, so that one script serves many machines."""
    names = ["cpu", "cuda:0", *_accelerators(), *(openvino.PREFIX + kind for kind in openvino.KINDS), *STACKS]
    return list(dict.fromkeys([*names, *plugin_names(ENTRY_POINTS), *(device.name for device in _devices.values())]))


def best_present() -> list[str]:
    """Torch's accelerators, then the CPU. Devices of lower precision have to be named."""
    return [*_accelerators(), "cpu"]


def disable(device: str | torch.device) -> None:
    """Drains a device: its subgraphs move to their next device, in every wrapper."""
    find_device(device).health.set_disabled(True)


def enable(device: str | torch.device) -> None:
    """Gives a device back. Its subgraphs return once their code is ready."""
    found = find_device(device)
    found.health.set_absence(found.absence())
    found.health.set_disabled(False)
    found.health.recheck()


def _accelerators() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    return [f"{accelerator.type}:{index}" for index in range(torch.get_device_module(accelerator).device_count())]


def _built_in(name: str) -> Device | None:
    if name in STACKS:
        return OnnxDevice(name)
    if match := _OPENVINO_NAME.fullmatch(name):
        return openvino.OpenVINODevice(match[1])
    if not (match := _TORCH_NAME.fullmatch(name)):
        return None
    if match[1] == "cpu":
        return TorchDevice(torch.device("cpu"))
    if match[1] in ("cuda", "xpu", "mps", getattr(torch.accelerator.current_accelerator(), "type", None)):
        return TorchDevice(torch.device(match[1], int(match[2] or 0)))
    return None
