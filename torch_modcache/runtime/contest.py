"""Times a frozen plan on each installed back end, keeps the fastest that matches eager, and caches the choice.

Whole plans are timed, because the thread pools of two runtimes can fight over the cores.
"""

import dataclasses
import statistics
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.backends import backend_names, find_backend, host
from torch_modcache.backends.protocol import embeds_weights
from torch_modcache.cache.keys import digest_json
from torch_modcache.cache.store import DiskStore, Entry
from torch_modcache.devices import Device
from torch_modcache.errors import CaptureError
from torch_modcache.plan.plan import Plan, Step
from torch_modcache.plan.spans import exact_copy
from torch_modcache.runtime.journal import Journal
from torch_modcache.runtime.options import Options
from torch_modcache.runtime.program import InputRefused, Program
from torch_modcache.runtime.router import Router
from torch_modcache.runtime.slots import Effort, Slot, Slots

# The default, Inductor under other names, and what is no compiler.
_NO_RIVALS = ("inductor", "inductor-avx2", "compile", "eager")
_ROUNDS, _CALLS, _SECONDS_IN_A_TURN = 2, 7, 0.3
_LEAST_GAIN = 1.05  # less may be noise


def is_open_to_contest(plan: Plan, options: Options) -> bool:
    leaves_the_choice = options.freeze and options.backend == "auto" and not (options.devices or options.placement)
    return bool(
        leaves_the_choice
        and plan.steps
        and not (plan.training or plan.random)
        and {step.home for step in plan.steps} == {"cpu"}
    )


class _Mixed(Slots):
    """One back end for some graphs, and the default for the rest."""

    def __init__(self, options: Options, store: DiskStore | None, journal: Journal, default: Slots) -> None:
        super().__init__(options, store, journal, vault=default.vault)
        self.graphs: set[str] = set()
        self._default = default

    def find(self, plan: Plan, step: Step, device: Device, sizes: Mapping[str, int], effort: Effort) -> Slot:
        find = super().find if step.graph in self.graphs else self._default.find
        return find(plan, step, device, sizes, effort)


class Contest:
    def __init__(
        self, program: Program, inputs: list[torch.Tensor], options: Options, store: DiskStore | None, journal: Journal
    ) -> None:
        self._program, self._options, self._store, self._journal = program, options, store, journal
        self._quiet = Journal(warns=False)  # what a rival cannot do is no news to the user
        self._plan, self._default = program.router.plan, program.router.slots
        self._rivals: dict[str, tuple[_Mixed, Program]] = {}
        self.awaited: list[Future[Any]] = []
        names = [name for name in backend_names() if name not in _NO_RIVALS and _serves_the_cpu(name)]
        facts = {"plan": self._plan.digest, "rivals": " ".join(names), "CPU features": host.cpu_features()}
        self._parts = {**facts, "threads": str(torch.get_num_threads()), "torch version": str(torch.__version__)}
        self._name = f"plan-0-{digest_json(self._parts)}"
        known = _choices.get(self._name) or ((entry := store and store.get(self._name)) and entry.header)
        self.is_over = bool(known)
        if known:
            self._adopt(known)
            return
        self._inputs = list(map(exact_copy, inputs))
        for name in names:
            self._enter(name, self._plan.graphs)

    def _enter(self, name: str, graphs: Collection[str]) -> None:
        slots = self._rivals[name][0] if name in self._rivals else None
        slots = slots or _Mixed(
            dataclasses.replace(self._options, backend=name), self._store, self._quiet, self._default
        )
        slots.graphs = set(graphs)
        self._rivals[name] = slots, Program(Router(self._plan, slots, self._options, self._quiet), self._program.sizes)

    def advance(self, state: list[torch.Tensor]) -> None:
        """Asks for the rivals' code, and holds the contest once all of it is there."""
        if self.is_over or not all(future.done() for future in self.awaited):
            return
        self.awaited = list(self._program.settle(state).awaited)
        for name, (slots, program) in list(self._rivals.items()):
            legs = program.settle(state).legs
            if refused := slots.graphs & {
                leg.route.step.graph for leg in legs if leg.slot.failure or leg.route.rejection
            }:
                if any(leg.slot.faults for leg in legs if leg.route.step.graph in refused):
                    self._leave_out(name)
                self._enter(name, slots.graphs - refused)
            self.awaited += self._rivals[name][1].settle(state).awaited
        if not self.awaited:
            self.is_over = True
            with torch.no_grad(), internals.DisableAutocast():
                self._decide(self._time(state))
            self._rivals, self._inputs = {}, []

    def _leave_out(self, name: str) -> None:
        self._journal.note("miss", f"{name} does not match eager, and is left out")

    def _time(self, state: list[torch.Tensor]) -> dict[str, float]:
        default = next((leg.slot.backend for leg in self._program.itinerary.legs if leg.compiled), "eager")
        programs = {default: self._program}
        programs |= {
            name: program for name, (slots, program) in self._rivals.items() if slots.graphs and name != default
        }
        samples: dict[str, list[float]] = {name: [] for name in programs}
        try:
            for name, program in list(programs.items()) * _ROUNDS:
                program.compute(program.settle(state), self._inputs, state)  # which compares new code with torch
                if program.settle(state).failures and name != default:
                    self._leave_out(name)
                    samples.pop(name, None)
                deadline = time.perf_counter() + _SECONDS_IN_A_TURN
                for _ in range(_CALLS if name in samples else 0):
                    start = time.perf_counter()
                    program.compute(program.itinerary, self._inputs, state)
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
        graphs = sorted(self._rivals[fastest][0].graphs) if timings[fastest] * _LEAST_GAIN < timings[default] else []
        choice = {
            "label": "choice of back end",
            "parts": self._parts,
            "timings": timings,
            "winner": fastest,
            "graphs": graphs,
        }
        _choices[self._name] = choice
        if self._store:
            self._store.put(self._name, Entry(choice, b""))
        self._adopt(choice)

    def _adopt(self, choice: dict[str, Any]) -> None:
        router, winner = self._program.router, choice["winner"]
        router.timings = choice["timings"]
        if choice["graphs"]:
            if winner not in self._rivals:
                self._enter(winner, choice["graphs"])
            router.take_routes_of(self._rivals[winner][1].router)


_choices: dict[str, dict[str, Any]] = {}


def _serves_the_cpu(name: str) -> bool:
    backend = find_backend(name)
    return (not embeds_weights(backend) or backend.serves("cpu")) and not backend.unavailable("cpu")
