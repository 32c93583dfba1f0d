"""`torch-modcache devices`."""

import argparse
import json
from typing import Any

from humanfriendly import format_size
from tabulate import tabulate

from torch_modcache.backends import backend_names, resolve_backend
from torch_modcache.compiler.targets import can_serve
from torch_modcache.devices import Device, device_names, find_device
from torch_modcache.errors import summarize
from torch_modcache.native.library import library, why_missing


def add_commands(commands: Any) -> None:
    command = commands.add_parser("devices", help="list devices and back ends, and why any is unusable")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(run=_list)


def _list(options: argparse.Namespace) -> None:
    devices = [_row(name, _device) for name in device_names()]
    present = [find_device(row["name"]) for row in devices if row["usable"]]
    backends = [_row(name, lambda name: _backend(name, present)) for name in backend_names()]
    kernels = None if why_missing() else {"in_use": library().variant, "runnable": library().variants}
    if options.json:
        print(json.dumps({"devices": devices, "backends": backends, "kernels": kernels}))
        return
    rows = [(row["name"], _status(row), row.get("description"), _size(row.get("budget"))) for row in devices]
    print(tabulate(rows, ("device", "status", "description", "room for weights")), end="\n\n")
    rows_of_backends = [(row["name"], _status(row), ", ".join(row.get("devices", ()))) for row in backends]
    print(tabulate(rows_of_backends, ("back end", "status", "devices")))
    if kernels:
        print(f"\nThe native kernels are {library().variant}. This processor can run {', '.join(library().variants)}.")


def _row(name: str, examine: Any) -> dict[str, Any]:
    try:
        facts = examine(name)
    except Exception as error:  # one broken plug-in must not hide the rest
        facts = {"reason": summarize(error)}
    return {"name": name, "usable": facts["reason"] is None, **facts}


def _device(name: str) -> dict[str, Any]:
    device = find_device(name)
    for _ in range(10):  # a driver may take several probes' time to start
        if not (reason := device.health.cause or device.diagnose()):
            return {
                "reason": None,
                "description": device.description(),
                "emulated": device.is_emulated,
                "budget": device.budget(),
            }
    return {"reason": reason}


def _backend(name: str, present: list[Device]) -> dict[str, Any]:
    backend = resolve_backend(name)
    served = [device for device in present if can_serve(backend, device)]
    usable = [device.name for device in served if not backend.unavailable(device.target)]
    reason = backend.unavailable(served[0].target if served else "cpu") or "none of its devices is usable"
    return {"reason": None if usable else reason, "devices": usable}


def _status(row: dict[str, Any]) -> str:
    return "usable" if row["usable"] else f"unusable: {row['reason']}"


def _size(size: int | None) -> str:
    return format_size(size) if size else ""
