"""Turns the arguments of `wrap` into what the placer needs."""

import fnmatch
from collections.abc import Mapping
from functools import partial

import torch
from torch import fx

from torch_modcache.backends import find_backend
from torch_modcache.backends.protocol import embeds_weights
from torch_modcache.cache.keys import digest_json
from torch_modcache.devices import Device, find_device
from torch_modcache.errors import NoDeviceError
from torch_modcache.plan.place import Candidate, Wishes
from torch_modcache.runtime.options import Options

_MOST_NAMES_SHOWN = 40


def wishes_for(options: Options, prefix: str) -> tuple[Wishes, str]:
    """Also returns all that they rest on, as a part of the plan's key."""
    order, pins = options.order(), options.pins()
    if not order and not pins:
        named = options.backend.values() if isinstance(options.backend, Mapping) else [options.backend]
        picky = sorted(name for name in named if name != "auto" and embeds_weights(find_backend(name)))
        return (Wishes(declines=partial(_declines, options)), str(picky)) if picky else (Wishes(), "")
    candidates, facts = {}, []
    for device in dict.fromkeys([*order, *pins.values(), find_device("cpu")]):
        budget = options.budgets().get(device.name, device.budget())
        backend = options.backends_for(device)[0]
        candidates[device.name] = Candidate(budget, partial(supports, device, backend))
        limits = [backend.name, backend.unavailable(device.target)] if embeds_weights(backend) else []
        facts.append([device.name, device.description(), budget, limits])
    names, pinned = tuple(device.name for device in order), {pattern: device.name for pattern, device in pins.items()}
    key = digest_json([names, list(pinned.items()), facts, prefix if pins else ""])
    return Wishes(names, pinned, candidates, partial(_declines, options), prefix), key


def supports(device: Device, backend: object, node: fx.Node) -> bool:
    # Where torch can run it instead, what a back end lacks is no reason to leave the device.
    return device.supports(node) and (device.runs_torch or getattr(backend, "supports", bool)(node))


def _declines(options: Options, node: fx.Node, name: str) -> str:
    device = find_device(name)
    backend = options.backends_for(device)[0]
    lacks = device.runs_torch and embeds_weights(backend) and not backend.supports(node)
    return f"{backend.name} lacks some of its operators" if lacks else ""


def require_matching_patterns(options: Options, model: torch.nn.Module) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)] if options.placement else []
    for pattern in options.placement or ():
        if pattern not in names and not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            outermost = sorted(filter(None, names), key=lambda name: name.count("."))[:_MOST_NAMES_SHOWN]
            more = f" and {len(names) - 1 - len(outermost)} more" if len(names) - 1 > len(outermost) else ""
            raise ValueError(f"placement pattern {pattern!r} matches no module; there are {', '.join(outermost)}{more}")


def require_a_device(options: Options) -> None:
    """Before the first call, which runs on the plain model whatever the devices."""
    devices = [*options.order(), *options.pins().values()]
    if options.devices is not None and not any(device.health.available for device in devices):
        causes = "; ".join(f"{device.name}: {device.health.cause}" for device in dict.fromkeys(devices))
        raise NoDeviceError(f"no device is available ({causes})")
