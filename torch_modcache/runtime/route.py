"""One step of a plan on one device: its code there, its weights there, and whether it can run there now."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.cache.compiled import Function
from torch_modcache.devices import Device
from torch_modcache.devices.health import Health, epoch
from torch_modcache.errors import summarize
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import Plan, Step
from torch_modcache.plan.retarget import retarget
from torch_modcache.runtime.comparison import close
from torch_modcache.runtime.embedded import Embedded
from torch_modcache.runtime.prepared import Frozen
from torch_modcache.runtime.slots import Effort, Slot, Slots
from torch_modcache.runtime.transfers import WeightCopy, transfer

_MOST_ENGINES = 4  # for each route, where every set of sizes needs its own
_ENGINE_TOLERANCE = 5e-2  # wide enough for an NPU's half precision, and far below a fault of conversion


class Readiness(NamedTuple):
    slot: Slot
    function: Function | None  # None: eager kernels
    awaited: Future[Any] | None = None
    embedded: bool = False


class Route:
    def __init__(self, plan: Plan, step: Step, device: Device, slots: Slots, keeps_weights: bool) -> None:
        self.step, self.device = step, device
        self.away = device.torch_device != step.home
        self.keeps_weights = keeps_weights
        self.seconds: float | None = None  # of its latest run
        self.rejection: str | None = None  # why the device's own runtime will never run it
        self._plan, self.slots = plan, slots
        self._copies: dict[int, WeightCopy] = {}
        self._engines: dict[tuple[int, ...], Embedded] = {}
        self._frozen: dict[Slot, Frozen] = {}
        self._compared = self._suspended = False
        # Trouble of this step alone, above all a lack of memory, which other steps on the device may not have.
        self.own_health = Health(partial(_diagnose, device, plan, step))

    @cached_property
    def weights(self) -> dict[int, int]:
        return self._plan.weights_of(self.step)

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(retarget(self._plan.graphs[self.step.graph], self.step.home, self.device.torch_device))

    @cached_property
    def places(self) -> list[torch.device]:
        """Where each of its reads must be."""
        return [torch.device(spec.device) for spec in self.interpreter.graph.inputs]

    def timed(self, function: Function) -> Function:
        """The function as its device runs it, and under the step's name in torch's profiler."""
        function, is_profiling = self.device.wrap(function), internals.is_profiling

        def run(arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            start = perf_counter()
            if is_profiling():
                with torch.profiler.record_function(f"modcache: {self.step.name}"):
                    results = function(arguments)
            else:
                results = function(arguments)
            self.seconds = perf_counter() - start
            return results

        return run

    def obstacle(self) -> str | None:
        return self.device.health.cause or self.own_health.cause

    def prepare(self, sizes: Mapping[str, int], state: Sequence[torch.Tensor], effort: Effort) -> Readiness:
        """Asks for whatever is missing, and does not wait for it."""
        slot = self.slots.find(self._plan, self.step, self.device, sizes, effort)
        if slot.failure and not self.device.runs_torch:
            self.rejection = slot.failure
        if slot.preparation and not self.rejection:
            if slot not in self._frozen:
                self._frozen[slot] = Frozen(slot.code, slot.preparation)
            return Readiness(slot, self._frozen[slot])
        if slot.embedder is None or self.rejection:
            return Readiness(slot, None if self.rejection else slot.code, slot.future)

        own = self.step.own_sizes(sizes)
        key = (id(slot), *(own.values() if slot.embedder.needs_fixed_sizes(self.device.target) else ()))
        first = len(self._plan.inputs)
        weights = {position + bool(own): state[value - first] for position, value in self.weights.items()}
        engine = self._engines.pop(key, None)
        if engine is None or not engine.is_current(weights) or engine.future.cancelled():
            if engine:
                engine.future.cancel()
            binder = slot.code
            if self.slots.vault:
                facts = {"label": self.step.name, "code": slot.key, "back end": slot.backend, "sizes": str(key[1:])}
                binder = self.slots.vault.wrap(
                    binder, {**facts, "device": self.device.name, "model": self.device.description()}
                )
            engine = Embedded(binder, weights, own)
        self._engines[key] = engine
        if len(self._engines) > _MOST_ENGINES:
            self._engines.pop(next(iter(self._engines))).future.cancel()
            epoch.advance()  # whoever used it must let go
        if not engine.future.done():
            return Readiness(slot, None, engine.future)
        if error := engine.future.exception():
            self._engine_failed(f"{slot.backend} failed: {summarize(error)}")
            return Readiness(slot, None)
        function = engine.function()
        return Readiness(slot, function if self._compared else partial(self._run_and_compare, function), None, True)

    def _engine_failed(self, reason: str) -> None:
        self._engines = {}
        if cause := self.device.diagnose():
            self.device.health.fail(cause)
        elif "out of memory" in reason.lower():
            self.own_health.fail("out of memory")
        else:
            self.rejection = reason

    def _run_and_compare(self, function: Function, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Another runtime reads each operator in its own way, so its first result is checked against torch's."""
        results = function(arguments)
        if self._compared:
            return results
        start = len(arguments) - len(self.places)
        placed = [t if t.device == p else transfer(t, p) for t, p in zip(arguments[start:], self.places, strict=True)]
        expected = self.interpreter([*arguments[:start], *placed])
        if len(results) == len(expected) and all(map(partial(close, tolerance=_ENGINE_TOLERANCE), results, expected)):
            self._compared, self._suspended = True, False
            return results
        if self._suspended:
            self._engines, self._suspended = {}, False
        else:
            self.rejection = "its result there differs from torch's"
        epoch.advance()
        return expected

    def weight(self, position: int, source: torch.Tensor) -> torch.Tensor:
        copy = self._copies.get(position)
        if copy is None or not copy.is_current(source):
            del copy
            self._copies.pop(position, None)  # first, so that the device never holds both
            copy = self._copies[position] = WeightCopy.of(source, self.places[position])
        return copy.tensor

    def release(self) -> None:
        """Frees what it holds on the device. Its code stays cached."""
        self._copies, self._frozen = {}, {}
        if self.device.health.fault:
            # Freeing an engine can hang with the device, and most outages leave it good. It is checked on return.
            self._compared, self._suspended = False, True
            return
        engines, self._engines = self._engines, {}
        for engine in engines.values():
            engine.future.cancel()


def _diagnose(device: Device, plan: Plan, step: Step) -> str | None:
    """Probes for room for all that the step reads and writes."""
    graph, sizes = plan.graphs[step.graph], step.own_sizes(plan.examples)
    needed = sum(
        math.prod(evaluate(size, sizes) for size in spec.shape) * getattr(torch, spec.dtype).itemsize
        for spec in (*graph.inputs, *graph.output_specs)
    )
    return device.diagnose(max(needed, 1))
