"""Times a frozen plan on each installed back end, keeps the fastest that matches eager, and caches the choice.

Whole plans are timed, because the thread pools of two runtimes can fight over the cores.
"""

import dataclasses
import statistics
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.backends import backend_names, host, resolve_backend
from torch_modcache.cache import memory
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.compiler.finder import CodeFinder
from torch_modcache.compiler.sources import CodeSources
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.devices import Device
from torch_modcache.digests import digest_json
from torch_modcache.errors import CaptureError
from torch_modcache.executor.faults import InputRefused
from torch_modcache.executor.router import Router
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.options import Options
from torch_modcache.plan.plan import Plan, Subgraph
from torch_modcache.reporting.journal import EventKind, Journal
from torch_modcache.spans import exact_copy

# The default, Inductor under other names, and what is no compiler.
_NO_RIVALS = ("native", "inductor", "inductor-avx2", "compile", "eager")
_ROUNDS, _CALLS, _SECONDS_IN_A_TURN = 2, 7, 0.3
_LEAST_GAIN = 1.05  # less may be noise


def can_be_autotuned(plan: Plan, options: Options) -> bool:
    leaves_the_choice = options.freeze and options.backend == "auto" and not (options.devices or options.placement)
    is_on_the_cpu = {subgraph.home for subgraph in plan.subgraphs} == {"cpu"}
    # The rivals would only widen lowered weights again.
    return leaves_the_choice and is_on_the_cpu and not (plan.training or plan.random or options.precision)


class _MixedFinder(CodeFinder):
    """One back end for some graphs, and the default for the rest."""

    def __init__(self, sources: CodeSources, default: CodeFinder) -> None:
        super().__init__(sources)
        self.graphs: set[str] = set()
        self._default = default

    def find(
        self, plan: Plan, subgraph: Subgraph, device: Device, sizes: Mapping[str, int], may_compile: bool = True
    ) -> SubgraphCode:
        find = super().find if subgraph.graph in self.graphs else self._default.find
        return find(plan, subgraph, device, sizes, may_compile)


class _Rival(NamedTuple):
    finder: _MixedFinder
    sized: SizedPlan


class Autotuner:
    def __init__(self, sized: SizedPlan, inputs: list[torch.Tensor], store: DiskStore | None) -> None:
        self._sized, self._store, self._default = sized, store, sized.router.finder
        self._journal = self._default.sources.journal
        self._quiet = Journal(warns=False)  # what a rival cannot do is no news to the user
        self._rivals: dict[str, _Rival] = {}
        self.awaited: list[Future[Any]] = []
        names = [name for name in backend_names() if name not in _NO_RIVALS and _serves_the_cpu(name)]
        facts = {"plan": sized.plan.digest, "rivals": " ".join(names), "CPU features": host.cpu_features()}
        self._parts = {**facts, "threads": str(torch.get_num_threads()), "torch version": str(torch.__version__)}
        self._name = f"plan-0-{digest_json(self._parts)}"
        known = memory.backend_choices.get(self._name) or ((entry := store and store.get(self._name)) and entry.header)
        self.is_over = bool(known)
        if known:
            self._adopt(known)
            return
        self._inputs = list(map(exact_copy, inputs))
        for name in names:
            self._add_rival(name, sized.plan.graphs)

    def advance(self, state: list[torch.Tensor]) -> None:
        """Asks for the rivals' code, and times them once all of it is there."""
        if self.is_over or not all(future.done() for future in self.awaited):
            return
        self.awaited = list(self._sized.settle(state).awaited)
        for name, (finder, sized) in list(self._rivals.items()):
            failed = [one for one in sized.settle(state).subgraphs if one.failure]
            if refused := finder.graphs & {one.route.subgraph.graph for one in failed}:
                if any(one.code.faults for one in failed if one.route.subgraph.graph in refused):
                    self._leave_out(name)
                self._add_rival(name, finder.graphs - refused)
            self.awaited += self._rivals[name].sized.settle(state).awaited
        if not self.awaited:
            self.is_over = True
            with torch.no_grad(), internals.DisableAutocast():
                self._decide(self._time(state))
            self._rivals, self._inputs = {}, []

    def _add_rival(self, name: str, graphs: Collection[str]) -> None:
        if name in self._rivals:
            finder = self._rivals[name].finder
        else:
            options = dataclasses.replace(self._default.sources.options, backend=name)
            finder = _MixedFinder(CodeSources(options, self._store, self._quiet), self._default)
        finder.graphs = set(graphs)
        router = Router(self._sized.plan, finder, self._sized.router.engine_cache)
        self._rivals[name] = _Rival(finder, SizedPlan(router, self._sized.sizes))

    def _leave_out(self, name: str) -> None:
        self._journal.note(EventKind.MISS, f"{name} does not match eager, and is left out")

    def _time(self, state: list[torch.Tensor]) -> dict[str, float]:
        keys = (one.code.key for one in self._sized.schedule.subgraphs if one.is_compiled)
        default = next((key.backend.name for key in keys if key), "eager")
        plans = {default: self._sized}
        plans |= {name: one.sized for name, one in self._rivals.items() if one.finder.graphs and name != default}
        samples: dict[str, list[float]] = {name: [] for name in plans}
        try:
            for name, sized in list(plans.items()) * _ROUNDS:
                sized.compute(sized.settle(state), self._inputs, state)  # which compares new code with torch
                if sized.settle(state).failures and name != default:
                    self._leave_out(name)
                    samples.pop(name, None)
                deadline = time.perf_counter() + _SECONDS_IN_A_TURN
                for _ in range(_CALLS if name in samples else 0):
                    start = time.perf_counter()
                    sized.compute(sized.schedule, self._inputs, state)
                    samples[name].append(time.perf_counter() - start)
                    if time.perf_counter() > deadline:
                        break
        except (InputRefused, CaptureError, RuntimeError, IndexError):  # the weights no longer go with the kept input
            return {}
        return {name: statistics.median(seconds) for name, seconds in samples.items()}

    def _decide(self, timings: dict[str, float]) -> None:
        self._journal.compiles += self._quiet.compiles
        if not timings:
            return
        default, fastest = next(iter(timings)), min(timings, key=timings.__getitem__)
        is_a_gain = timings[fastest] * _LEAST_GAIN < timings[default]
        choice = {
            "label": "choice of back end",
            "parts": self._parts,
            "timings": timings,
            "winner": fastest,
            "graphs": sorted(self._rivals[fastest].finder.graphs) if is_a_gain else [],
        }
        memory.backend_choices.put(self._name, choice)
        if self._store:
            self._store.put(self._name, Entry(choice, b""))
        self._adopt(choice)

    def _adopt(self, choice: dict[str, Any]) -> None:
        router, winner = self._sized.router, choice["winner"]
        router.timings = choice["timings"]
        if choice["graphs"]:
            if winner not in self._rivals:
                self._add_rival(winner, choice["graphs"])
            router.take_routes_of(self._rivals[winner].sized.router)


def _serves_the_cpu(name: str) -> bool:
    backend = resolve_backend(name)
    return backend.serves("cpu") and not backend.unavailable("cpu")
