"""One step of a plan on one device: its code there, its weights there, and whether it can run there now."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from time import perf_counter
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.backends.job import is_torch_itself
from torch_modcache.backends.protocol import Binder
from torch_modcache.cache.compiled import Compiled, Function
from torch_modcache.checking.code import Trials, WrongResult
from torch_modcache.checking.samples import Kind, bytes_needed
from torch_modcache.devices import Device
from torch_modcache.devices.health import Health, epoch
from torch_modcache.errors import CompileError, summarize
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import Plan, Step, hold
from torch_modcache.plan.retarget import retarget
from torch_modcache.runtime.embedded import Embedded
from torch_modcache.runtime.first_run import FirstRunCheck, Standing, placed_for
from torch_modcache.runtime.prepared import Frozen
from torch_modcache.runtime.slots import Effort, Slot, Slots
from torch_modcache.runtime.transfers import WeightCopy, transfer

_MOST_ENGINES = 4  # for each route, where every set of sizes needs its own


class Readiness(NamedTuple):
    slot: Slot
    function: Function | None  # None: eager kernels
    awaited: Future[Any] | None = None
    embedded: bool = False
    compared: bool = True  # False: its next run will be compared with torch's kernels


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
        self._compared = self._suspended = self._kernels_differ = False
        # Trouble of this step alone, above all a lack of memory, which other steps on the device may not have.
        self.own_health = Health(partial(_diagnose, device, plan, step))

    @cached_property
    def weights(self) -> dict[int, int]:
        return self._plan.weights_of(self.step)

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(retarget(self._plan.graphs[self.step.graph], self.step.home, self.device.torch_device))

    @cached_property
    def at_home(self) -> Interpreter:
        return Interpreter(self._plan.graphs[self.step.graph])

    @property
    def can_compute(self) -> bool:
        """False: it could only hand the step to the kernels at home."""
        return not self._kernels_differ and (self.device.runs_torch or not self.rejection)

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
        code = slot.loaded
        if code is None or self.rejection:
            return Readiness(slot, None, slot.future)
        if slot.embedder is None:
            return self._with_live_weights(slot, code)

        own = self.step.own_sizes(sizes)
        key = (id(slot), *(own.values() if slot.embedder.needs_fixed_sizes(self.device.target) else ()))
        first = len(self._plan.inputs)
        weights = {position + bool(own): state[value - first] for position, value in self.weights.items()}
        engine = self._engines.pop(key, None)
        if engine is None or not engine.is_current(weights) or engine.future.cancelled():
            if engine:
                engine.future.cancel()
            binder: Binder = partial(_bind_and_try, slot, code, self.device)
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
        if self._compared:
            return Readiness(slot, function, None, True)
        # Each engine has weights of its own, so the verdict on their shared code is not enough.
        standing = Standing(lambda: self._compared, self._trust_engine, self._distrust_engine)
        return Readiness(slot, FirstRunCheck(function, self.at_home, slot.tolerance, standing), None, True, False)

    def _with_live_weights(self, slot: Slot, code: Compiled) -> Readiness:
        function = code.function
        if code.preparation:
            if (frozen := self._frozen.get(slot)) is None or frozen.function is not function:
                frozen = self._frozen[slot] = Frozen(function, code.preparation)
            function = frozen
        if code.verdict.agreed_in_a_call or is_torch_itself(function, self._plan.graphs[self.step.graph]):
            return Readiness(slot, function)
        standing = Standing(
            lambda: code.verdict.agreed_in_a_call,
            partial(slot.record, code, agreed_in_a_call=True),
            partial(slot.reject, code),
        )
        return Readiness(slot, FirstRunCheck(function, self.at_home, slot.tolerance, standing), compared=False)

    def eager_kernels(self, slot: Slot) -> Function:
        """How it runs without code. Another device's kernels are compared with those at home, as code is."""
        if self._kernels_differ:
            return self._go_home
        if slot.kernels_agreed or not self.away or self.step.eager_reason:
            return self.interpreter
        trust = partial(setattr, slot, "kernels_agreed", True)
        standing = Standing(lambda: slot.kernels_agreed, trust, self._distrust_kernels)
        return FirstRunCheck(self.interpreter, self.at_home, slot.tolerance, standing)

    def _go_home(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        return self.at_home(placed_for(self.at_home.graph, arguments))

    def _distrust_kernels(self, fault: str) -> None:
        self._kernels_differ, self.rejection = True, f"{self.device.name} computes it differently from torch: {fault}"
        epoch.advance()

    def _engine_failed(self, reason: str) -> None:
        self._engines = {}
        if cause := self.device.diagnose():
            self.device.health.fail(cause)
        elif "out of memory" in reason.lower():
            self.own_health.fail("out of memory")
        else:
            self.rejection = reason

    def _trust_engine(self) -> None:
        self._compared, self._suspended = True, False

    def _distrust_engine(self, fault: str) -> None:
        if self._suspended:
            self._engines, self._suspended = {}, False
        else:
            self.rejection = f"its result there differs from torch's: {fault}"
        epoch.advance()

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


def _bind_and_try(
    slot: Slot,
    code: Compiled,
    device: Device,
    weights: Mapping[int, torch.Tensor],
    sizes: Mapping[str, int],
    saved: bytes | None,
) -> Function:
    """Code that holds weights exists only in this process, so it meets its generated inputs here."""
    engine: Function = code.function(weights, sizes, saved)
    if saved is None and code.verdict.samples is None:
        graph, conditions = slot.graph, slot.conditions
        inputs = {position - bool(graph.symbols): weight for position, weight in weights.items()}
        placed = {n: transfer(weight, torch.device(graph.inputs[n].device)) for n, weight in inputs.items()}
        is_flexible = not slot.embedder.needs_fixed_sizes(device.target)
        kinds = [kind for kind in Kind if not (kind is Kind.TINY and device.computes_in_half_precision)]
        try:
            trials = Trials(graph, slot.origins, slot.tolerance, placed)
            slot.record(
                code, samples=trials.run(engine, sizes, lambda other: is_flexible and hold(conditions, other), kinds)
            )
        except WrongResult as wrong:
            raise CompileError(f"its result there differs from torch's: {wrong}") from None
    return engine


def _diagnose(device: Device, plan: Plan, step: Step) -> str | None:
    """Probes for room for all that the step reads and writes."""
    return device.diagnose(max(bytes_needed(plan.graphs[step.graph], step.own_sizes(plan.examples)), 1))
