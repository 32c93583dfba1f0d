"""What a device is. Subclass `Device` to add one."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property

import torch
from torch import fx

from torch_modcache.devices.health import Health
from torch_modcache.errors import summarize
from torch_modcache.plan.graph import Function
from torch_modcache.process.concurrency import Task

PROBE_LIMIT_SECONDS = 1.0
_FIRST_SUSPICION_SECONDS, _POLL_SECONDS = 0.02, 0.002


class DeviceFault(Exception):
    """Raised by a device that knows it has failed. It never reaches the user."""

    def __init__(self, device: "Device", cause: str) -> None:
        super().__init__(cause)
        self.device = device


class Declined(Exception):
    """Raised by an engine for a call that it would get wrong, as when a value overflows. The next device answers it."""


class Device:
    name: str
    torch_device = "cpu"  # where the tensors that it reads and writes live
    backends: tuple[str, ...] = ("native", "inductor", "torchscript")  # what backend="auto" tries, in order
    runs_torch = True  # False: only its own back end computes on it, and eager kernels run on the host
    is_emulated = False  # True: the CPU stands in for the hardware, so its times say nothing
    probe_seconds: float | None = None  # if a probe may take longer than usual

    @property
    def target(self) -> str:
        """The name that back ends know it by."""
        return self.torch_device if self.runs_torch else self.name

    @property
    def computes_in_half_precision(self) -> bool:
        """Whether it may do so for float32 tensors. Its results are then held to half precision's tolerance."""
        return not self.runs_torch

    def absence(self) -> str | None:
        """Why this machine does not have it, or None."""
        return None

    def description(self) -> str:
        """Anything that affects placement. It is a part of a plan's key."""
        return ""

    def budget(self) -> int | None:
        """Bytes of weights that it can hold. Never derived from what is free now, or no two starts would agree."""
        return None

    def supports(self, node: fx.Node) -> bool:
        """`node.target` is the operator, and `node.meta["val"]` its result as a tensor without data."""
        return True

    def probe(self, needed_bytes: int) -> None:
        """Computes something small, and raises if that fails or there is no room. It may hang."""

    def has_run_out_of_memory(self) -> bool:
        """Whether an allocation has failed since this was last asked. Native code's errors do not say so."""
        return False

    def wrap(self, function: Function) -> Function:
        """A chance to watch or fail each run of a subgraph."""
        return function

    def drain(self) -> None:
        """Waits for queued work, with `await_work`, before tensors are copied to or from the device."""

    def free_memory(self) -> None:
        """Gives back what the allocator keeps, after subgraphs have left."""

    @cached_property
    def health(self) -> Health:
        return Health(self.diagnose, self.absence())

    def diagnose(self, needed_bytes: int = 0) -> str | None:
        """Probes under the time limit. Returns what is wrong, or None."""
        earlier, probe = self._probes.get(needed_bytes), self._start_probe(needed_bytes)
        concurrent.futures.wait([probe], limit := self.probe_seconds or PROBE_LIMIT_SECONDS)
        if probe is earlier and probe.done():  # it began before we asked, so its answer may be out of date
            concurrent.futures.wait([probe := self._start_probe(needed_bytes)], limit)
        return _verdict(probe, limit)

    def await_work(self, finished: Callable[[float], bool]) -> None:
        """Waits for as long as the device answers probes. `finished(seconds)` waits that long at most."""
        patience = _FIRST_SUSPICION_SECONDS
        while not finished(patience):
            probe, deadline = self._start_probe(0), time.monotonic() + PROBE_LIMIT_SECONDS
            while not probe.done() and time.monotonic() < deadline:
                if finished(_POLL_SECONDS):
                    return
            if cause := _verdict(probe, PROBE_LIMIT_SECONDS):
                raise DeviceFault(self, cause)
            patience = min(8 * patience, PROBE_LIMIT_SECONDS)

    @cached_property
    def _probes(self) -> dict[int, Future[None]]:
        return {}

    def _start_probe(self, needed_bytes: int) -> Future[None]:
        running = self._probes.get(needed_bytes)
        if running and not running.done():  # or a hung device would collect a thread for each probe
            return running
        future: Future[None] = Task()

        def run() -> None:
            try:
                self.probe(needed_bytes)
            except Exception as error:
                future.set_exception(error.with_traceback(None))
            else:
                future.set_result(None)

        self._probes[needed_bytes] = future
        threading.Thread(target=run, name="modcache probe", daemon=True).start()
        return future


def _verdict(probe: Future[None], limit: float) -> str | None:
    if not probe.done():
        return f"not answering a probe within {limit:g} s"
    error = probe.exception()
    return None if error is None else describe_fault(error)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in str(error).lower()


def describe_fault(error: BaseException) -> str:
    if isinstance(error, DeviceFault | Declined):
        return str(error)
    return "out of memory" if is_out_of_memory(error) else f"failed with {summarize(error)}"


def tensors_of(node: fx.Node) -> Sequence[torch.Tensor]:
    """What a node reads, and those of its results that are used."""
    results = [node.meta["val"]]
    if not isinstance(results[0], torch.Tensor):
        results = [item.meta["val"] for item in node.users]
    values = [*results, *(source.meta["val"] for source in node.all_input_nodes)]
    return [value for value in values if isinstance(value, torch.Tensor)]
