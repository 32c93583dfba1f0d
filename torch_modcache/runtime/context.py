"""What the engines of one wrapper share: its options, caches, journal and code."""

import concurrent.futures
import contextlib
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import torch

from torch_modcache.cache.plans import PlanCache
from torch_modcache.cache.store import DiskStore
from torch_modcache.errors import CaptureError, CompileError, NoDeviceError
from torch_modcache.plan.channels import carry_layouts
from torch_modcache.plan.plan import Plan
from torch_modcache.runtime.contest import Contest, is_open_to_contest
from torch_modcache.runtime.journal import Journal
from torch_modcache.runtime.options import Options
from torch_modcache.runtime.packing.shelf import Shelf
from torch_modcache.runtime.program import Program
from torch_modcache.runtime.router import Itinerary, Router
from torch_modcache.runtime.slots import Slots
from torch_modcache.runtime.vault import Vault

_REDRAW_SECONDS = 0.5


class HasWeights(Protocol):
    @property
    def live(self) -> tuple[Any, list[torch.Tensor]] | None: ...


class Context:
    def __init__(self, options: Options, secret: bytes | None = None, shelf: Shelf | None = None) -> None:
        """With a `secret`, code that holds weights is cached too. `shelf` is the code of a packed model."""
        self.options = options
        self.journal = Journal()
        self.store = store = options.store(self.journal.cache_problem)
        self.plans = PlanCache(self.store)
        # By the name of the module served: one, unless hooks divide the model.
        self.last_used: dict[str, tuple[HasWeights, Program]] = {}
        self.detours = 0  # how often a module has turned out not to be one graph
        self.generating = 0  # calls of `generate` under way, in which several modules take turns
        # Engines are as large as the model, so they never go to a shared tier.
        disk = store and DiskStore(store.folder, store.limit, self.journal.cache_problem)
        vault = Vault(secret, disk, self.journal) if secret and disk else None
        self._slots = Slots(options, self.store, self.journal, shelf, vault)
        self._is_packed = shelf is not None
        self._training_slots: Slots | None = None
        self.contests: dict[Router, tuple[HasWeights, Contest]] = {}
        self._contest_lock = threading.RLock()
        self._routers: dict[str, Router] = {}
        self._latest: dict[Router, tuple[HasWeights, Program]] = {}

    def router_for(self, digest: str, plan: Plan) -> Router:
        if digest not in self._routers:
            slots = self._slots
            if plan.training:
                slots = self._training_slots = self._training_slots or Slots(
                    self.options.for_training(), self.store, self.journal
                )
            elif self.options.freeze and not self._is_packed:
                plan = carry_layouts(plan)
            self._routers[digest] = Router(plan, slots, self.options, self.journal)
        return self._routers[digest]

    def prepare(
        self, binding: HasWeights, program: Program, state: list[torch.Tensor], trains: bool = False
    ) -> Itinerary:
        """Asks for the program's code, and says how a call should run now."""
        self._latest[program.router] = binding, program
        # In training and under deterministic algorithms, the switch must come at the same call in every run.
        patient = trains or not self.options.background or torch.are_deterministic_algorithms_enabled()
        # Only a miss waits. A move never does.
        is_miss = not program.router.started or (not program.itinerary.legs and not program.router.is_displaced())
        if patient and is_miss:
            wait_for(lambda: [*program.settle(state).awaited, *self.advance_contests()])
        itinerary = program.settle(state)
        self.announce_failures(itinerary)
        return itinerary

    def open_contest(self, binding: HasWeights, program: Program, inputs: list[torch.Tensor]) -> None:
        router = program.router
        if is_open_to_contest(router.plan, self.options) and not router.timings and router not in self.contests:
            self.contests[router] = binding, Contest(program, inputs, self.options, self.store, self.journal)

    def advance_contests(self) -> list[Future[Any]]:
        with self._contest_lock:
            for router, (binding, contest) in list(self.contests.items()):
                if live := binding.live:
                    with contextlib.suppress(NoDeviceError):
                        contest.advance(live[1])
                if contest.is_over or not live:
                    del self.contests[router]
            return [future for _, contest in self.contests.values() for future in contest.awaited]

    def wait(self) -> None:
        latest = [*self._latest.values(), *self.last_used.values()]
        for router in self._latest:
            router.recheck()

        def awaited() -> list[Future[Any]]:
            futures: list[Future[Any]] = [
                *self._slots.pending(),
                *(self._training_slots.pending() if self._training_slots else ()),
            ]
            futures += self.advance_contests()
            for binding, program in latest:
                if live := binding.live:
                    with contextlib.suppress(NoDeviceError):  # nothing is pending then, and the next call will say why
                        futures += program.settle(live[1]).awaited
            return futures

        wait_for(awaited)
        for _, program in latest:
            self.announce_failures(program.itinerary)

    def has_checks_left(self) -> bool:
        """Whether the next call like the last would be compared with torch, in part or whole."""
        for binding, program in list(self.last_used.values()):
            itinerary = program.itinerary
            forward = itinerary.legs[: len(program.router.plan.forward_steps)]
            is_used = binding.live and itinerary.useful
            if is_used and (getattr(binding, "pending_check", None) or not all(leg.compared for leg in forward)):
                return True
        return False

    def announce_failures(self, itinerary: Itinerary) -> None:
        for name, reason in itinerary.failures:
            if self.options.strict:
                raise CompileError(f"{name}: {reason}")
            self.journal.warn_once(reason, f"{name} runs eagerly: {reason}")

    def answer_eagerly(self, reason: str, name: str) -> None:
        if self.options.strict:
            raise CaptureError(reason)
        self.journal.note("eager", reason, name or None)
        self.journal.warn_once(reason, f"{name or 'the model'} runs eagerly: {reason}")


def wait_for(awaited: Callable[[], list[Future[Any]]]) -> None:
    """`awaited` is asked again and again, because one build can lead to another."""
    pending = set(awaited())
    if not pending:
        return
    from tqdm import tqdm

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    with tqdm(total=len(pending), desc="compiling", unit="subgraph", leave=False, disable=not watched) as bar:
        while pending:
            done, _ = concurrent.futures.wait(pending, _REDRAW_SECONDS, concurrent.futures.FIRST_COMPLETED)
            pending = set(awaited())
            bar.total = bar.n + len(done) + len(pending)
            bar.update(len(done))
