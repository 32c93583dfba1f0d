"""Gets code for a subgraph on a device: from memory, from disk, or from a compiler."""

import enum
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch_modcache.backends import Backend, process
from torch_modcache.backends.job import Built, Job
from torch_modcache.backends.protocol import Preparation, builds_of, embeds_weights
from torch_modcache.cache.compiled import Compiled, code_name, code_parts, compiled, explain_code_miss
from torch_modcache.cache.keys import digest, digest_json
from torch_modcache.cache.store import DiskStore, Entry
from torch_modcache.cache.verdict import Verdict
from torch_modcache.checking.samples import Origins
from torch_modcache.checking.tolerance import tolerance_of
from torch_modcache.devices import Device
from torch_modcache.devices.health import epoch
from torch_modcache.errors import summarize
from torch_modcache.plan.expressions import Expression
from torch_modcache.plan.graph import Graph
from torch_modcache.plan.plan import Plan, Step, hold
from torch_modcache.plan.retarget import retarget
from torch_modcache.runtime import background
from torch_modcache.runtime.journal import Journal
from torch_modcache.runtime.options import Options
from torch_modcache.runtime.origins import origins_of
from torch_modcache.runtime.packing.shelf import Shelf
from torch_modcache.runtime.vault import Vault

_MOST_SIZE_RANGES = 6
_WRONG = "failed the comparison with torch"

_lock = threading.RLock()
_building: dict[str, Future[Built]] = {}


class Effort(enum.Enum):
    """How far to go for code that is not cached."""

    NONE = enum.auto()  # a call is recovering from a fault, and must not share the CPU with a compiler's start
    BACKGROUND = enum.auto()
    FOREGROUND = enum.auto()  # a compiler that lives in this process may run in this thread


class Slots:
    """The slots of one wrapper. Equal steps on one device share theirs."""

    def __init__(
        self,
        options: Options,
        store: DiskStore | None,
        journal: Journal,
        shelf: Shelf | None = None,
        vault: Vault | None = None,
    ) -> None:
        self.vault = vault
        self._settings = (options, store, journal, shelf)
        self._freezes = options.freeze
        self._slots: dict[tuple[Any, ...], Slot] = {}

    def pending(self) -> list[Future[Built]]:
        """Takes in the builds that have ended, and returns the rest."""
        slots = [slot for slot in list(self._slots.values()) if slot.future]
        for slot in slots:
            slot.poll(Effort.BACKGROUND)
        return [slot.future for slot in slots if slot.future]

    def find(self, plan: Plan, step: Step, device: Device, sizes: Mapping[str, int], effort: Effort) -> "Slot":
        """The slot whose code serves these sizes, polled once.

        A compiler may assume things of the sizes, say that a sum is short. Sizes that break an assumption lead on to
        another slot, which is compiled with them as its example.
        """
        ranges, examples = "", plan.examples
        frozen = [position + bool(step.symbols) for position in plan.weights_of(step)] if self._freezes else []
        for _ in range(_MOST_SIZE_RANGES):
            key = (step.graph, device.name, ranges, *frozen)
            if key not in self._slots:
                graph = retarget(plan.graphs[step.graph], step.home, device.torch_device)
                self._slots[key] = Slot(
                    plan, step, graph, device, step.own_sizes(examples), ranges, frozen, *self._settings
                )
            slot = self._slots[key]
            slot.poll(effort)
            own = step.own_sizes(sizes)
            broken = [condition for condition in slot.conditions if not hold([condition], own)]
            if not broken:
                return slot
            ranges, examples = digest_json([ranges, broken]), dict(sizes)
        slot.give_up(f"{slot.backend} keeps making assumptions that the sizes break")
        return slot


class Slot:
    """The code of one distinct subgraph on one device."""

    def __init__(
        self,
        plan: Plan,
        step: Step,
        graph: Graph,
        device: Device,
        examples: dict[str, int],
        ranges: str,
        frozen: list[int],
        options: Options,
        store: DiskStore | None,
        journal: Journal,
        shelf: Shelf | None,
    ) -> None:
        self.label, self.graph = step.name, graph
        self.embedder: Any = None  # the back end, if its code holds weights
        self.conditions: list[Expression] = []
        self.backend, self.key, self.origin = "eager", step.graph, "pending"
        self.loaded: Compiled | None = None  # a Function, or a Binder if `embedder` is set. None: use eager kernels.
        self.kernels_agreed = False  # whether its device's own eager kernels have been compared with those at home
        self.failure: str | None = None
        self.future: Future[Built] | None = None
        self._step, self._device, self._examples, self._ranges = step, device, examples, ranges
        self._plan, self._frozen = plan, frozen
        self.faults: tuple[str, ...] = ()
        self._options, self._store, self._journal, self._shelf = options, store, journal, shelf

    @property
    def stored_entry(self) -> Entry | None:
        """The code, if it is of a kind that can be kept."""
        return self.loaded.entry if self.loaded and self._backend.stored else None

    @cached_property
    def tolerance(self) -> float:
        return tolerance_of([self.graph, self._plan.graphs[self._step.graph]], [self._device])

    @cached_property
    def origins(self) -> Origins:
        return origins_of(self._plan, self._step, self._device.torch_device)

    def record(self, code: Compiled, **findings: Any) -> None:
        """Adds to the verdict on the code, for other wrappers and later processes too."""
        with _lock:
            code.verdict = replace(code.verdict, **findings)
            code.entry = code.verdict.attached_to(code.entry)
            if self._store and compiled.get(self.key) is code:
                self._store.amend(self.key, code.entry)

    def reject(self, code: Compiled, fault: str) -> None:
        """The code has differed from torch in a user's call. A more cautious build takes its place, if there is one."""
        with _lock:
            if code is not self.loaded:  # another thread has seen it too
                return
            self.faults = (*code.verdict.faults, fault)
            if self.origin == "packed" or len(self.faults) >= len(builds_of(self._backend)):
                self.record(code, faults=self.faults, has_code=False)
                self._give_up_on_faults()
                return
            self.origin, self.conditions = "pending", []
            self.loaded = None
            self._journal.note("miss", f"its code {_WRONG}: {fault}", self.label)
        epoch.advance()

    def poll(self, effort: Effort) -> None:
        """Takes the next step towards having code."""
        with _lock:
            if self.origin == "pending" and (self.future is None or self._asked_in != os.getpid()):
                self._request(effort)
            if self.origin == "pending" and self.future and self.future.done():
                self._collect(self.future)

    def give_up(self, reason: str) -> None:
        self.failure = reason
        self._use_eager_kernels(reason)
        epoch.advance()

    def _give_up_on_faults(self) -> None:
        self.give_up(f"its code {_WRONG}: {self.faults[0]}")

    def _use_eager_kernels(self, reason: str) -> None:
        self.backend, self.origin, self.conditions = "eager", "eager", []
        self.embedder = self.future = self.loaded = None
        self._journal.note("eager", reason, self.label)

    def _request(self, effort: Effort) -> None:
        if self._step.eager_reason:
            self._use_eager_kernels(self._step.eager_reason)
            return
        obstacles, target = [], self._device.target
        if self._shelf and self._find_packed(self._shelf):
            return
        for backend in self._options.backends_for(self._device):
            if self._shelf and not self._shelf.may_write_files:
                if not hasattr(backend, "without_files"):
                    obstacles.append(f"{backend.name} would write the graph to disk, and allow_compile is not set")
                    continue
                backend = backend.without_files()
            if not backend.stored and (obstacle := backend.unavailable(target)):
                obstacles.append(obstacle)
                continue
            frozen = self._frozen if hasattr(backend, "compile_frozen") else []
            facts = {
                **backend.target(target),
                "range of sizes": self._ranges,
                **({"frozen weights": str(frozen)} if frozen else {}),
            }
            parts = code_parts(self._step.graph, backend.name, self._device.name, facts)
            self._backend, self.backend, self.key = backend, backend.name, code_name(parts)
            if self._find_cached():
                return
            if obstacle := backend.unavailable(target):
                obstacles.append(obstacle)
                continue
            if effort is Effort.NONE:
                return
            self._journal.note("miss", "; ".join([explain_code_miss(self._store, parts), *obstacles]), self.label)
            checks = self.origins, self.tolerance, self.faults
            self._start(backend, Job(self.label, parts, self.graph, target, self._examples, frozen, *checks), effort)
            return
        self.give_up("; ".join(obstacles))

    def _find_packed(self, shelf: Shelf) -> bool:
        for backend, entry, obstacle in shelf.candidates(self._step.graph, self._device.target, self._ranges):
            if not set(self._frozen).issuperset(entry.header.get("preparation", {}).get("reads", ())):
                continue  # it is for another step with this graph, whose weights are other arguments
            if backend and not obstacle:
                # A key of its own, so that no wrapper with a disk cache ever finds it.
                self._backend, self.backend = backend, backend.name
                self.key = f"packed-{digest_json([entry.header['parts'], digest(entry.payload)])}"
                try:
                    self._use(compiled.get(self.key) or self._load(entry), "packed")
                    return True
                except Exception as error:
                    obstacle = summarize(error)
            message = f"the packed code does not fit this machine ({obstacle})"
            self._journal.note("miss", message, self.label)
            self._journal.warn_once("packed code", f"{message}, so the model runs from its graphs")
        return False

    def _find_cached(self) -> bool:
        if code := self._in_memory():
            self._use(code, "memory")
        elif self._store and (entry := self._store.get(self.key)) and Verdict.of(entry).knows_of(self.faults):
            try:
                self._use(self._load(entry), "remote" if self.key in self._store.fetched else "disk")
            except Exception as error:
                self._store.remove(self.key)
                self._journal.cache_problem(f"cached code for {self.label} does not load: {summarize(error)}")
        return self.origin != "pending"

    def _in_memory(self) -> Compiled | None:
        code = compiled.get(self.key)
        return code if code and code.verdict.knows_of(self.faults) else None

    def _start(self, backend: Backend, job: Job, effort: Effort) -> None:
        self._asked_in = os.getpid()
        self._asked_first = self.key not in _building
        if not self._asked_first:
            self.future = _building[self.key]
            return
        store = self._store if backend.stored else None
        if process.can_isolate(backend):
            future = process.submit(backend, job, store)
        else:
            future = (background.now if effort is Effort.FOREGROUND else background.later)(
                lambda: job.run(backend, store)
            )
        self.future = _building[self.key] = future
        future.add_done_callback(lambda _: _building.pop(job.name, None))

    def _collect(self, future: Future[Built]) -> None:
        try:
            entry, compiled_here, function = future.result()
            code = self._in_memory() or self._load(entry, function)
        except Exception as error:
            self.give_up(f"{self.backend} failed: {summarize(error)}")
            return
        counts = compiled_here and self._asked_first
        self._journal.compiles += counts
        self._use(code, "compiled" if counts else "memory" if compiled_here else "disk")

    def _load(self, entry: Entry, function: Any = None) -> Compiled:
        verdict, stored = Verdict.of(entry), entry.header.get("preparation")
        if function is None and verdict.has_code:
            function = self._backend.load(entry.payload, self.graph, self._device.target)
        compiled[self.key] = Compiled(function, entry, verdict, stored and Preparation.from_json(stored))
        return compiled[self.key]

    def _use(self, code: Compiled, origin: str) -> None:
        verdict = code.verdict
        self.faults = verdict.faults
        if not verdict.has_code:
            self._give_up_on_faults()
            return
        if verdict.faults:
            self._journal.note("rebuilt", f"its first code {_WRONG}: {verdict.faults[0]}", self.label)
        self.embedder = self._backend if embeds_weights(self._backend) else None
        self.loaded = code
        self.conditions = code.entry.header["conditions"]
        self.origin, self.future = origin, None
        if (
            self._store
            and self._backend.stored
            and origin not in ("disk", "remote", "packed")
            and not self._store.get(self.key)
        ):
            self._store.put(self.key, code.entry)


def _forget_builds() -> None:
    global _lock
    _lock = threading.RLock()
    _building.clear()


os.register_at_fork(after_in_child=_forget_builds)
