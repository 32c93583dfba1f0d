"""Turns the arguments of `wrap` into what the placer needs."""

import fnmatch
from collections.abc import Mapping
from functools import partial

import torch
from torch import fx

from torch_modcache.backends import BaseBackend
from torch_modcache.compiler.targets import (
    backends_for,
    device_order,
    memory_budgets,
    named_backends_that_embed_weights,
    pinned_devices,
)
from torch_modcache.devices import Device, find_device
from torch_modcache.digests import digest_json
from torch_modcache.errors import NoDeviceError
from torch_modcache.options import Options
from torch_modcache.passes.place import Candidate, PlacementRequest

_MOST_NAMES_SHOWN = 40


def placement_request(options: Options, prefix: str) -> tuple[PlacementRequest, str]:
    """Also returns all that it rests on, as a part of the plan's key."""
    order, pins = device_order(options), pinned_devices(options)
    if not order and not pins:
        picky = named_backends_that_embed_weights(options)
        if not picky:
            return PlacementRequest(), ""
        return PlacementRequest(declines=partial(_declines, options)), str(picky)
    candidates, facts = {}, []
    for device in dict.fromkeys([*order, *pins.values(), find_device("cpu")]):
        budget = memory_budgets(options).get(device.name, device.budget())
        backend = backends_for(options, device)[0]
        candidates[device.name] = Candidate(budget, partial(supports, device, backend))
        limits = [backend.name, backend.unavailable(device.target)] if backend.embeds_weights else []
        facts.append([device.name, device.description(), budget, limits])
    names, pinned = tuple(device.name for device in order), {pattern: device.name for pattern, device in pins.items()}
    key = digest_json([names, list(pinned.items()), facts, prefix if pins else ""])
    return PlacementRequest(names, pinned, candidates, partial(_declines, options), prefix), key


def supports(device: Device, backend: BaseBackend, node: fx.Node) -> bool:
    # Where torch can run it instead, what a back end lacks is no reason to leave the device.
    return device.supports(node) and (device.runs_torch or backend.supports(node))


def _declines(options: Options, node: fx.Node, name: str) -> str:
    device = find_device(name)
    backend = backends_for(options, device)[0]
    lacks = device.runs_torch and backend.embeds_weights and not backend.supports(node)
    return f"{backend.name} lacks some of its operators" if lacks else ""


def require_matching_patterns(options: Options, model: torch.nn.Module) -> None:
    patterns = dict.fromkeys(options.placement or (), "placement")
    patterns |= dict.fromkeys(options.precision if isinstance(options.precision, Mapping) else (), "precision")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)] if patterns else []
    for pattern, argument in patterns.items():
        if pattern not in names and not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            outermost = sorted(filter(None, names), key=lambda name: name.count("."))[:_MOST_NAMES_SHOWN]
            more = f" and {len(names) - 1 - len(outermost)} more" if len(names) - 1 > len(outermost) else ""
            raise ValueError(
                f"{argument} pattern {pattern!r} matches no module; there are {', '.join(outermost)}{more}"
            )


def require_a_device(options: Options) -> None:
    """Before the first call, which runs on the plain model whatever the devices."""
    devices = [*device_order(options), *pinned_devices(options).values()]
    if options.devices is not None and not any(device.health.available for device in devices):
        causes = "; ".join(f"{device.name}: {device.health.cause}" for device in dict.fromkeys(devices))
        raise NoDeviceError(f"no device is available ({causes})")
