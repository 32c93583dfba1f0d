"""A device that fails on request, for tests and failover drills."""

import threading
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Literal, Self

import torch
from torch import fx

from torch_modcache.cache.disk import parse_size
from torch_modcache.devices import Device, DeviceFault, register_device, unregister_device
from torch_modcache.passes.operators import short_name
from torch_modcache.plan.graph import Function

Fault = Literal["oom", "lost", "hang"]


class SimulatedDevice(Device):
    """Computes on the CPU. It exists within its `with` block, and is never chosen automatically.

    Args:
        memory: How many bytes of weights it holds, such as 10**6 or "1MB".
        supports: A function that is given an operator's name, such as "aten.sort.default", or a collection of the
            operators that it has, such as {"addmm", "relu"}. None: all of them.
    """

    def __init__(
        self,
        name: str,
        memory: int | str | None = None,
        supports: Callable[[str], bool] | Collection[str] | None = None,
    ) -> None:
        self.name = name
        self.runs = 0  # of subgraphs
        self._memory = parse_size(memory) if isinstance(memory, str) else memory
        self._supports = supports
        # A function cannot be compared with that of another process, so plans made with one are never reused.
        self._description = uuid.uuid4().hex if callable(supports) else str(supports and sorted(supports))
        self._fault: Fault | None = None
        self._answering = threading.Event()
        self._answering.set()

    def __enter__(self) -> Self:
        register_device(self)
        self.health.set_absence(None)
        return self

    def __exit__(self, *exception: object) -> None:
        unregister_device(self)
        self.recover()

    def fail(self, kind: Fault = "lost") -> None:
        """As with real hardware, nothing notices until a subgraph or a probe meets the fault."""
        if kind not in ("oom", "lost", "hang"):
            raise ValueError(f"unknown fault {kind!r}; choose from oom, lost, hang")
        self._fault = kind
        (self._answering.clear if kind == "hang" else self._answering.set)()

    def recover(self) -> None:
        self._fault = None
        self._answering.set()

    def description(self) -> str:
        return f"simulated {self._description}"

    def budget(self) -> int | None:
        return self._memory

    def supports(self, node: fx.Node) -> bool:
        if self._supports is None or callable(self._supports):
            return self._supports is None or bool(self._supports(str(node.target)))
        short = short_name(node.target)
        # A view computes nothing, so nobody should have to list it.
        is_view = getattr(node.target, "is_view", False)
        return is_view or any(name in self._supports for name in (short, f"aten.{short}", str(node.target)))

    def probe(self, needed_bytes: int) -> None:
        self._answering.wait()
        self._raise_fault(allocates=needed_bytes > 0)

    def wrap(self, function: Function) -> Function:
        def run(arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            if not self._answering.is_set():
                self.await_work(self._answering.wait)
            self._raise_fault(allocates=True)
            results = function(arguments)
            self._raise_fault(allocates=False)  # lost while it ran
            self.runs += 1
            return results

        return run

    def _raise_fault(self, allocates: bool) -> None:
        fault = self._fault
        if fault == "lost":
            raise DeviceFault(self, "lost")
        if fault == "oom" and allocates:
            raise torch.OutOfMemoryError(f"{self.name} is out of memory")
