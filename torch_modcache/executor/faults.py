"""Tells a device's fault from a fault of the code, and both from the user's error."""

from typing import NamedTuple

import torch

from torch_modcache.devices import Device, DeviceFault
from torch_modcache.devices.device import Declined, describe_fault, is_out_of_memory
from torch_modcache.executor.engines import StaleWeights
from torch_modcache.executor.first_run import Rejected
from torch_modcache.executor.runnable import Runner
from torch_modcache.executor.schedule import ReadySubgraph, Schedule
from torch_modcache.executor.transfers import WeightCopy

# A device with less than this to spare is taken to be out of memory, whatever the error said.
_SPARE_BYTES = 2**24


class Unavailable(Exception):
    """The device's flag was down when the subgraph's turn came."""


class InputRefused(Exception):
    """Eager kernels refuse the call too. The plain model should answer it, which mostly means raising."""


class Failure(NamedTuple):
    """What is kept of an exception. The exception itself would keep its frames' tensors alive."""

    text: str
    needs_only_rerouting: bool
    is_declined: bool
    out_of_memory: bool
    device: Device | None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        device = error.device if isinstance(error, DeviceFault) else None
        return cls(
            describe_fault(error),
            isinstance(error, Unavailable | StaleWeights | Rejected),
            isinstance(error, Declined),
            is_out_of_memory(error),
            device,
        )


def blame_device(failure: Failure, ready: ReadySubgraph, schedule: Schedule) -> bool:
    """Marks what is at fault, if that is a device. Errors of generated code all look alike, so probes decide."""
    if failure.device:
        _lose(failure.device, failure.text)
        return True
    # An accelerator reports an error late, perhaps in another device's subgraph.
    suspects = {other.route.device: None for other in (ready, *schedule.subgraphs) if other.route.device.name != "cpu"}
    for device in suspects:
        if device.health.fault and device.torch_device == "cpu":
            continue
        cause = device.diagnose()
        if cause and cause != "out of memory":
            _lose(device, cause)
            return True
    route = ready.route
    if not (failure.out_of_memory or (route.device in suspects and _lacked_memory(route.device))):
        return False
    if route.subgraph.devices == [route.subgraph.home]:  # the code is not at fault, and has nowhere else to go
        raise InputRefused(failure.text)
    route.own_health.fail("out of memory")
    return True


def _lacked_memory(device: Device) -> bool:
    if device.has_run_out_of_memory():
        return True
    return device.torch_device != "cpu" and device.diagnose(_SPARE_BYTES) == "out of memory"


def _lose(device: Device, cause: str) -> None:
    device.health.fail(cause)
    WeightCopy.forget_all_on(torch.device(device.torch_device))


def blame_code(failure: Failure, ready: ReadySubgraph) -> None:
    """The devices answer, and eager kernels at home accept the same input."""
    if ready.runner is Runner.CODE:
        ready.code.give_up(f"its code {failure.text}")
    elif ready.runner is Runner.ENGINE and ready.route.device.runs_torch:
        ready.route.reject(f"its code {failure.text}")
    else:  # perhaps a passing fault, which the probe came too late to see
        ready.route.own_health.fail(failure.text)
