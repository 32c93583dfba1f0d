"""Builds a subgraph with a rival back end, and times that code against the first choice's, in the compiler process.

Both run on generated inputs and on one thread, and only that thread's CPU time counts. So the program's own calls
neither wait for a contest nor sway it.
"""

import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from torch_modcache.backends import BaseBackend, host, resolve_backend
from torch_modcache.cache import measurements
from torch_modcache.cache.disk import DiskStore
from torch_modcache.cache.verdict import Verdict
from torch_modcache.checking.code import Trials
from torch_modcache.checking.threads import on_threads
from torch_modcache.compiler.job import Built, Job, with_preparation
from torch_modcache.compiler.request import CodeKey
from torch_modcache.plan.graph import Function
from torch_modcache.plan.plan import Plan
from torch_modcache.plan.preparation import Preparation

RIVAL = "inductor"
SWITCH_VARIABLE = "TORCH_MODCACHE_RIVALS"
LEAST_GAIN = 1.2  # less may be noise, or be lost on more threads
_FEWEST_TURNS, _MOST_TURNS, _SECONDS_OF_TIMING = 3, 50, 1.0


def is_open_to_rivals(plan: Plan) -> bool:
    """Other code rounds differently, so by default what a training run computes never depends on a timing."""
    setting = os.environ.get(SWITCH_VARIABLE)
    if setting == "none" or torch.are_deterministic_algorithms_enabled():
        return False
    return setting == "all" or not plan.training


def contest_parts(first_choice: CodeKey) -> dict[str, str]:
    return {"code": first_choice.name, "rival": RIVAL, "CPU features": host.cpu_features()}


def has_rival_won(seconds: Mapping[str, float], first_choice: str) -> bool:
    return RIVAL in seconds and seconds[RIVAL] * LEAST_GAIN < seconds[first_choice]


@dataclass(frozen=True)
class Contest(Job):
    """The rival's job. The entry that it returns has the times under "seconds"."""

    first_choice: str = ""
    frozen_for_first_choice: list[int] = field(default_factory=list)
    contest_parts: dict[str, str] = field(default_factory=dict)

    def run(self, backend: BaseBackend, store: DiskStore | None) -> Built:
        built = super().run(backend, store)
        header, seconds = built.entry.header, {}
        if Verdict.of(built.entry).has_code and not header["conditions"]:  # other sizes would each need a contest
            rival = built.function or backend.load(built.entry.payload, self.graph, self.device)
            preparation = Preparation.from_json(header["preparation"]) if "preparation" in header else None
            seconds = self._times(
                {self.first_choice: self._first_choices_code(), backend.name: with_preparation(rival, preparation)}
            )
        measurements.keep(store, self.contest_parts, seconds)  # here, since the program may have ended
        return built._replace(entry=built.entry._replace(header={**header, "seconds": seconds}))

    def _first_choices_code(self) -> Function:
        backend = resolve_backend(self.first_choice)
        code = replace(self, frozen=self.frozen_for_first_choice).compile(backend)
        return with_preparation(backend.load(code.data, self.graph, self.device), code.preparation)

    @torch.no_grad()
    def _times(self, functions: Mapping[str, Function]) -> dict[str, float]:
        arguments = Trials(self.graph, self.origins, self.tolerance).ordinary_arguments(self.examples)
        if arguments is None:
            return {}
        shortest, end = dict.fromkeys(functions, math.inf), time.thread_time() + _SECONDS_OF_TIMING
        with on_threads(1):
            for turn in range(1, _MOST_TURNS + 1):
                for name, function in functions.items():
                    start = time.thread_time()
                    function(list(arguments))
                    shortest[name] = min(shortest[name], time.thread_time() - start)
                if turn >= _FEWEST_TURNS and time.thread_time() > end:
                    break
        return shortest
