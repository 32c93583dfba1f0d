"""Engines: code with the weights built in, as OpenVINO and TensorRT need. They are made in the background."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache.cache.encrypted import EncryptedCodeCache
from torch_modcache.checking.code import Trials, WrongResult
from torch_modcache.checking.samples import Kind
from torch_modcache.compiler import builder
from torch_modcache.compiler.sources import Found
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.devices.device import Declined
from torch_modcache.devices.health import epoch
from torch_modcache.errors import CompileError, summarize
from torch_modcache.executor.first_run import FirstRunCheck, Trust
from torch_modcache.executor.runnable import Runnable, Runner
from torch_modcache.executor.staleness import Watch
from torch_modcache.executor.transfers import transfer
from torch_modcache.plan.graph import Binder, Function
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import hold

_MOST_ENGINES = 4  # for each route, where every set of sizes needs its own
_MOST_DECLINED = 4  # calls, before a route that has answered none is given up
_MOST_BUILDS_IN_OUTAGES = 3  # after so many, the build is taken for their cause

# By their position among the function's arguments.
Weights = Mapping[int, torch.Tensor]


class StaleWeights(Exception):
    """The weights have changed since they were built in."""


class EngineBuildFailed(Exception):
    pass


class _Engine:
    def __init__(self, backend: str, binder: Binder, weights: Weights, sizes: Mapping[str, int], outages: int) -> None:
        self.outages = outages  # that its device had had
        self._positions = list(weights)
        self._watch = Watch(list(weights.values()))
        self.task = builder.submit(backend, partial(_bind_copies, binder, self._watch, dict(weights), dict(sizes)))

    def is_current(self, arguments: Sequence[torch.Tensor] | Weights) -> bool:
        return self._watch.holds_for([arguments[position] for position in self._positions])

    def is_lost(self) -> bool:
        """As in a forked child, for an unfinished build, and for an engine that says so of itself."""
        if not self.task.done():
            return False
        return self.task.cancelled() or (not self.task.exception() and getattr(self.task.result(), "is_lost", bool)())


class EngineFunction:
    """An engine with `takes_held` takes tensors on its device at those positions, and can leave results there."""

    def __init__(self, engine: _Engine, note_outcome: Callable[[Declined | None], None]) -> None:
        self._engine, self._note_outcome = engine, note_outcome
        self._built: Any = engine.task.result()
        self.takes_held: Collection[int] | None = getattr(self._built, "takes_held", None)

    def __call__(self, arguments: list[Any], kept: Collection[int] = ()) -> Sequence[Any]:
        if not self._engine.is_current(arguments):
            raise StaleWeights
        try:
            results: Sequence[Any] = self._built(arguments, kept) if kept else self._built(arguments)
        except Declined as declined:
            self._note_outcome(declined)
            raise
        self._note_outcome(None)
        return results


class _EngineKey(NamedTuple):
    code: SubgraphCode
    sizes: tuple[int, ...]  # empty if one engine serves all


class Engines:
    """The engines of one subgraph on one device."""

    def __init__(self, cache: EncryptedCodeCache | None, at_home: Interpreter, reject: Callable[[str], None]) -> None:
        self._cache, self._at_home, self._reject = cache, at_home, reject
        self._engines: dict[_EngineKey, _Engine] = {}  # the one that was used last comes last
        self._is_compared = self._met_an_outage = self._has_answered = False
        self._declined = self._builds_in_outages = 0

    def runnable(self, code: SubgraphCode, found: Found, weights: Weights, sizes: Mapping[str, int]) -> Runnable:
        """Starts a build if one is needed, and does not wait for it."""
        backend = found.key.backend
        key = _EngineKey(code, tuple(sizes.values()) if backend.needs_fixed_sizes(code.request.device.target) else ())
        engine, outages = self._engines.pop(key, None), code.request.device.health.outages
        if (
            engine is None
            or not engine.is_current(weights)
            or engine.is_lost()
            or self._has_failed_with_its_device(engine, outages)
        ):
            if engine:
                engine.task.cancel()
            engine = _Engine(backend.name, self._binder(key, found), weights, sizes, outages)
        self._engines[key] = engine
        if len(self._engines) > _MOST_ENGINES:
            self._engines.pop(next(iter(self._engines))).task.cancel()
            epoch.advance()  # whoever used it must let go
        if not engine.task.done() or engine.task.cancelled():
            return Runnable(Runner.EAGER_KERNELS, awaited=engine.task)
        if error := engine.task.exception():
            self._engines = {}
            raise EngineBuildFailed(f"{backend.name} failed: {summarize(error)}")
        function = EngineFunction(engine, self._note_outcome)
        if self._is_compared:
            return Runnable(Runner.ENGINE, function)
        # Each engine has weights of its own, so the verdict on their shared code is not enough.
        trust = Trust(lambda: self._is_compared, self._trust, self._distrust)
        checked = FirstRunCheck(function, self._at_home, code.request.tolerance, trust)
        return Runnable(Runner.ENGINE, checked, is_compared=False)

    def release(self, device_has_failed: bool) -> None:
        if device_has_failed:
            # Freeing an engine can hang with the device, and most outages leave it good. It is checked on return.
            self._is_compared, self._met_an_outage = False, True
            return
        engines, self._engines = self._engines, {}
        for engine in engines.values():
            engine.task.cancel()

    def _has_failed_with_its_device(self, engine: _Engine, outages: int) -> bool:
        if not (engine.task.done() and engine.task.exception() and engine.outages != outages):
            return False
        self._builds_in_outages += 1
        return self._builds_in_outages < _MOST_BUILDS_IN_OUTAGES

    def _note_outcome(self, declined: Declined | None) -> None:
        if not declined:
            self._has_answered, self._builds_in_outages = True, 0
        elif not self._has_answered:
            self._declined += 1
            if self._declined == _MOST_DECLINED:
                self._reject(f"it has left every call to the next device: {declined}")

    def _binder(self, key: _EngineKey, found: Found) -> Binder:
        binder, request = partial(_bind_and_try, key.code, found), key.code.request
        if not self._cache:
            return binder
        facts = {
            "label": request.subgraph.name,
            "code": found.key.name,
            "back end": found.key.backend.name,
            "sizes": str(key.sizes),
            "device": request.device.name,
            "model": request.device.description(),
        }
        return self._cache.wrap(binder, facts)

    def _trust(self) -> None:
        self._is_compared, self._met_an_outage = True, False

    def _distrust(self, fault: str) -> None:
        if self._met_an_outage:
            self._engines, self._met_an_outage = {}, False
        else:
            self._reject(f"its result there differs from torch's: {fault}")
        epoch.advance()


def _bind_copies(binder: Binder, watch: Watch, weights: Weights, sizes: Mapping[str, int]) -> Function:
    return binder(watch.copies(weights), sizes, None)


def _bind_and_try(
    code: SubgraphCode, found: Found, weights: Weights, sizes: Mapping[str, int], saved: bytes | None
) -> Function:
    """An engine exists only in this process, so it meets its generated inputs here."""
    engine: Function = found.code.function(weights, sizes, saved)
    if saved is None and found.code.verdict.samples is None:
        request, conditions = code.request, found.code.entry.header["conditions"]
        graph, device = request.graph, request.device
        inputs = {position - bool(graph.symbols): weight for position, weight in weights.items()}
        placed = {n: transfer(weight, torch.device(graph.inputs[n].device)) for n, weight in inputs.items()}
        is_flexible = not found.key.backend.needs_fixed_sizes(device.target)
        beyond_half_precision = (Kind.TINY, Kind.LARGE, Kind.OFFSET) if device.computes_in_half_precision else ()
        kinds = [kind for kind in Kind if kind not in beyond_half_precision]
        trials = Trials(graph, request.origins, request.tolerance, placed)
        try:
            samples = trials.run(engine, sizes, lambda other: is_flexible and hold(conditions, other), kinds)
        except WrongResult as wrong:
            raise CompileError(f"its result there differs from torch's: {wrong}") from None
        code.record(found.code, samples=samples)
    return engine
