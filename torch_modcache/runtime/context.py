"""What the engines of one wrapper share: its options, caches, journal and code."""

import concurrent.futures
import sys
from collections.abc import Sequence

import torch

from torch_modcache.cache.plans import PlanCache
from torch_modcache.cache.store import DiskStore, configured_limit
from torch_modcache.errors import CompileError
from torch_modcache.plan.plan import Plan, Step
from torch_modcache.runtime.journal import Journal
from torch_modcache.runtime.options import Options
from torch_modcache.runtime.program import Program
from torch_modcache.runtime.slots import Slot

_REDRAW_SECONDS = 0.5


class Context:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.journal = Journal()
        folder = options.cache_folder()
        self.store = DiskStore(folder, configured_limit(), self.journal.cache_problem) if folder else None
        self.plans = PlanCache(self.store)
        self.last_used: dict[str, Program] = {}  # by the name of the module served: one, unless hooks divide the model
        self._programs: dict[str, Program] = {}
        self._slots: dict[tuple[str, str], Slot] = {}
        self._wanted: dict[Program, None] = {}

    def program_for(self, digest: str, plan: Plan) -> Program:
        if digest not in self._programs:
            self._programs[digest] = Program(plan, self._slot_for)
        return self._programs[digest]

    def _slot_for(self, plan: Plan, step: Step) -> Slot:
        key = (step.graph, step.devices[0])
        if key not in self._slots:
            self._slots[key] = Slot(plan, step, step.devices[0], self.options, self.store, self.journal)
        return self._slots[key]

    def make_ready(self, program: Program, quietly: bool = False) -> bool:
        """Asks for the program's code. True if calls should now run the program."""
        if program.ready:
            return True
        self._wanted[program] = None
        # Under deterministic algorithms the switch must come at the same call in every run.
        if not self.options.background or torch.are_deterministic_algorithms_enabled():
            _wait_for(program.distinct_slots)
        if not program.poll():
            if not quietly:
                self.journal.note("eager", "code is still compiling")
            return False
        failed = [slot for slot in program.distinct_slots if slot.failure]
        for slot in failed:
            if self.options.strict:
                raise CompileError(f"{slot.label}: {slot.failure}")
            self.journal.warn_once(slot.failure, f"{slot.label} runs eagerly: {slot.failure}")
        # With no code at all, the plain model is the fastest way to run eagerly.
        program.ready = not failed or any(slot.origin != "eager" for slot in program.distinct_slots)
        return program.ready

    def wait(self) -> None:
        programs = list(self._wanted)
        _wait_for(list(dict.fromkeys(slot for program in programs for slot in program.distinct_slots)))
        for program in programs:
            self.make_ready(program)

    def warn_eager(self, reason: str, name: str) -> None:
        self.journal.note("eager", reason, name or None)
        self.journal.warn_once(reason, f"{name or 'the model'} runs eagerly: {reason}")


def _wait_for(slots: Sequence[Slot]) -> None:
    pending = [slot for slot in slots if not slot.poll()]
    if not pending:
        return
    from tqdm import tqdm

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    with tqdm(total=len(pending), desc="compiling", unit="subgraph", leave=False, disable=not watched) as bar:
        while pending:
            futures = [future for slot in pending if (future := slot.future)]
            concurrent.futures.wait(futures, _REDRAW_SECONDS, concurrent.futures.FIRST_COMPLETED)
            done = [slot for slot in pending if slot.poll()]
            pending = [slot for slot in pending if slot not in done]
            bar.update(len(done))
            bar.refresh()
