"""Tells a device's fault from a fault of the code, and both from the user's error."""

from typing import NamedTuple

import torch

from torch_modcache.devices import Device, DeviceFault
from torch_modcache.devices.device import describe_fault, is_out_of_memory
from torch_modcache.runtime.embedded import StaleWeights
from torch_modcache.runtime.first_run import Rejected
from torch_modcache.runtime.router import Itinerary, Leg
from torch_modcache.runtime.transfers import WeightCopy

# A device with less than this to spare is taken to be out of memory, whatever the error said.
_SPARE_BYTES = 2**24


class Unavailable(Exception):
    """The device's flag was down when the step's turn came."""


class Failure(NamedTuple):
    """What is kept of an exception. The exception itself would keep its frames' tensors alive."""

    text: str
    needs_only_rerouting: bool
    out_of_memory: bool
    device: Device | None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        device = error.device if isinstance(error, DeviceFault) else None
        return cls(
            describe_fault(error),
            isinstance(error, Unavailable | StaleWeights | Rejected),
            is_out_of_memory(error),
            device,
        )


def blame_device(failure: Failure, leg: Leg, itinerary: Itinerary) -> bool:
    """Marks what is at fault, if that is a device. Errors of generated code all look alike, so probes decide."""
    if failure.device:
        _lose(failure.device, failure.text)
        return True
    # An accelerator reports an error late, perhaps in another device's step.
    suspects = {other.route.device: None for other in (leg, *itinerary.legs) if other.route.device.name != "cpu"}
    for device in suspects:
        if device.health.fault and device.torch_device == "cpu":
            continue
        cause = device.diagnose()
        if cause and cause != "out of memory":
            _lose(device, cause)
            return True
    route = leg.route
    only_the_plain_device = route.step.devices == [route.step.home]
    if (
        failure.out_of_memory or (leg.route.device in suspects and _is_full(route.device))
    ) and not only_the_plain_device:
        route.own_health.fail("out of memory")
        return True
    return False


def _is_full(device: Device) -> bool:
    return device.torch_device != "cpu" and device.diagnose(_SPARE_BYTES) == "out of memory"


def _lose(device: Device, cause: str) -> None:
    device.health.fail(cause)
    WeightCopy.forget_all_on(torch.device(device.torch_device))
