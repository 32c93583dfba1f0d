"""The CPU, CUDA, and every other accelerator that torch drives."""

import contextlib
import time
from typing import Any

import torch
from torch import fx

from torch_modcache.devices.device import Device, tensors_of
from torch_modcache.operators.families import ATTENTION_BACKWARDS, ATTENTION_KERNELS, aten_name

# Left for activations and for the libraries' own use.
_SHARE_FOR_WEIGHTS = 0.8
_SPIN_SECONDS = 2e-5
# Torch puts one of these words in the name of each kernel that only one kind of device has.
_VENDORS = frozenset({"mkldnn", "cudnn", "miopen", "thnn", "mps"})


class TorchDevice(Device):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.name = self.torch_device = str(device)
        self._failed_allocations = 0
        if device.type != "cpu":
            self.backends = ("inductor", "compile", "torchscript") if device.type == "cuda" else ("compile",)

    def absence(self) -> str | None:
        kind = self._device.type
        if kind == "cpu":
            return None
        accelerator = torch.accelerator.current_accelerator()
        if accelerator is None or accelerator.type != kind:
            return f"this build of torch has no {kind} support"
        count = torch.get_device_module(kind).device_count()
        return None if self._device.index < count else f"this machine has {count} {kind} devices"

    def description(self) -> str:
        return str(getattr(self._properties(), "name", ""))

    def budget(self) -> int | None:
        total = getattr(self._properties(), "total_memory", None)
        return int(total * _SHARE_FOR_WEIGHTS) if total else None

    def _properties(self) -> Any:
        query = getattr(torch.get_device_module(self._device.type), "get_device_properties", None)
        return query(self._device) if query and not self.health.absence else None

    def supports(self, node: fx.Node) -> bool:
        tensors, name = tensors_of(node), aten_name(node.target)
        if any(tensor.device.type == self._device.type for tensor in tensors):
            return True
        if self._device.type == "mps" and any(tensor.dtype is torch.float64 for tensor in tensors):
            return False
        is_retargeted = name in ATTENTION_KERNELS or name in ATTENTION_BACKWARDS
        return is_retargeted or _VENDORS.isdisjoint(name.split("_"))

    def probe(self, needed_bytes: int) -> None:
        # On a stream of its own, so that a busy device is not taken for a hung one.
        is_cuda = self._device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream(self._device)) if is_cuda else contextlib.nullcontext():
            torch.empty(needed_bytes, dtype=torch.uint8, device=self._device)
            if (torch.ones(1, device=self._device) + 1).cpu().item() != 2:
                raise RuntimeError("it computes wrong results")
        if needed_bytes:
            self.free_memory()

    def has_run_out_of_memory(self) -> bool:
        statistics = getattr(torch.get_device_module(self._device.type), "memory_stats", None)
        earlier, self._failed_allocations = (
            self._failed_allocations,
            statistics(self._device).get("num_ooms", 0) if statistics else 0,
        )
        return self._failed_allocations > earlier

    def drain(self) -> None:
        if self._device.type != "cuda":
            return
        event = torch.cuda.current_stream(self._device).record_event()

        def finished(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while not event.query() and time.monotonic() < deadline:
                time.sleep(_SPIN_SECONDS)
            return bool(event.query())

        self.await_work(finished)

    def free_memory(self) -> None:
        if release := getattr(torch.get_device_module(self._device.type), "empty_cache", None):
            release()
