"""The code of one distinct subgraph on one device, from the first request for it to its use or rejection."""

from dataclasses import replace
from typing import Any

from torch_modcache.backends.base import builds_of
from torch_modcache.cache.code import LoadedCode
from torch_modcache.checking.code import WrongResult
from torch_modcache.compiler.builds import Build
from torch_modcache.compiler.job import Built, with_preparation
from torch_modcache.compiler.request import CodeKey, CodeRequest
from torch_modcache.compiler.sources import CodeSources, Found, Impossible, Origin, origin_of
from torch_modcache.devices.health import epoch
from torch_modcache.errors import summarize
from torch_modcache.native.program import Program
from torch_modcache.native.running import ProgramFunction
from torch_modcache.plan.expressions import Expression
from torch_modcache.process.concurrency import Task, new_lock
from torch_modcache.reporting.journal import EventKind

_WRONG = "failed the comparison with torch"


class SubgraphCode:
    def __init__(self, request: CodeRequest, sources: CodeSources) -> None:
        self.request = request
        self.key: CodeKey | None = None  # once a back end has been chosen
        self.found: Found | None = None  # None: use eager kernels
        self.failure: str | None = None  # why there will be no code, unless the plan itself wants none
        self.faults: tuple[str, ...] = ()  # of the builds that have differed from torch
        self.kernels_agreed = False  # whether the device's own eager kernels have been compared with those at home
        self._sources, self._lock = sources, new_lock()
        self._build: Build | None = None
        self._stays_eager = self._has_a_successor = False

    @property
    def origin(self) -> Origin:
        """It also tells of a build that has ended but has not been collected yet."""
        if found := self.found:
            return found.origin
        if build := self._build:
            return origin_of(build)
        return Origin.EAGER if self._stays_eager else Origin.PENDING

    @property
    def awaited(self) -> Task[Built] | None:
        return build.task if (build := self._build) else None

    @property
    def conditions(self) -> list[Expression]:
        return found.code.entry.header["conditions"] if (found := self.found) else []

    @property
    def program(self) -> Program | None:
        function = found.code.function if (found := self.found) else None
        return function.loaded.program if isinstance(function, ProgramFunction) else None

    @property
    def torch_operators(self) -> list[str]:
        """Those that its program leaves to torch's kernels."""
        return list(dict.fromkeys(node.operator for node in program.operators)) if (program := self.program) else []

    def poll(self, may_compile: bool) -> None:
        """Goes as far towards having code as it can without waiting for a compiler."""
        if self.found or self._stays_eager:
            return
        with self._lock:
            if self._build and self._build.task.cancelled():  # it was the parent process's
                self._build = None
            if not (self.found or self._stays_eager or self._build):
                self._search(may_compile)
            if self._build and self._build.task.done() and not self._build.task.cancelled():
                self._collect(self._build)

    def record(self, code: LoadedCode, **findings: Any) -> None:
        """Adds to the verdict on the code, for other wrappers and later processes too."""
        with self._lock:
            code.verdict = replace(code.verdict, **findings)
            code.entry = code.verdict.attached_to(code.entry)
            if self.key:
                self._sources.keep_verdict(self.key, code)

    def complete_trials(self) -> None:
        """Gives the code the generated inputs that its build has left out. If it differs on one, it is rejected."""
        if not ((found := self.found) and found.code.verdict.lacks_trials):
            return
        job = replace(self._sources.job_for(self.request, found.key), wants_all_trials=True)
        function = with_preparation(found.code.function, found.code.preparation)
        try:
            samples = job.try_code(found.key.backend, function, self.conditions)
        except WrongResult as wrong:
            self.reject(found, str(wrong))
        else:
            self.record(found.code, samples=samples, lacks_trials=False)

    def timings(self) -> dict[str, float]:
        """Seconds on each back end, if there has been a contest."""
        return measured.seconds if (measured := self._sources.measurement(self.request)) else {}

    def start_contest(self) -> Task[Built] | None:
        return self._sources.start_contest(self.request)

    def end_contest(self, built: Built) -> None:
        self._sources.end_contest(self.request, built)
        winner = self._sources.winning_rival(self.request)
        with self._lock:
            if winner and self.found:
                self.key = winner.key
                self._use(winner)
        epoch.advance()

    def reject(self, found: Found, fault: str) -> None:
        """The code has differed from torch in a user's call. A more cautious build takes its place, if there is one."""
        with self._lock:
            if found is not self.found:  # another thread has seen it too
                return
            self.faults = (*found.code.verdict.faults, fault)
            if found.has_won_a_contest:  # so the first choice comes back
                self._sources.keep_times(self.request, {})
                self.faults = ()
            elif found.origin is Origin.PACKED or len(self.faults) >= len(builds_of(found.key.backend)):
                self.record(found.code, faults=self.faults, has_code=False)
                self._give_up_on_faults()
                return
            self.found = None
            self._note(EventKind.MISS, f"its code {_WRONG}: {fault}")
        epoch.advance()

    def give_up(self, reason: str) -> None:
        with self._lock:
            self.failure = reason
            self._stay_eager(reason)
        epoch.advance()

    def _search(self, may_compile: bool) -> None:
        if reason := self.request.subgraph.eager_reason:
            self._stay_eager(reason)
            return
        result = self._sources.search(self.request, self.faults)
        if isinstance(result, Impossible):
            self.give_up(result.reason)
            return
        self.key = result.key
        if isinstance(result, Found):
            self._use(result)
        elif may_compile:
            self._build = self._sources.compile(self.request, result, self.faults)
            self._has_a_successor = result.has_a_successor

    def _collect(self, build: Build) -> None:
        assert self.key
        try:
            found = self._sources.collect(self.request, self.key, build, self.faults)
        except Exception as error:
            reason = f"{self.key.backend.name} failed: {summarize(error)}"
            if not self._has_a_successor or self._sources.options.strict:
                self.give_up(reason)
                return
            self._sources.hand_over(self.key, reason)
            self._build, self.faults = None, ()
            self._search(may_compile=True)
        else:
            self._use(found)

    def _use(self, found: Found) -> None:
        verdict = found.code.verdict
        self.faults = verdict.faults
        if not verdict.has_code:
            self._give_up_on_faults()
            return
        if verdict.faults:
            self._note(EventKind.REBUILT, f"its first code {_WRONG}: {verdict.faults[0]}")
        for note in found.code.entry.header.get("notes", ()):
            self._note(EventKind.BUILD, note)
        self.found, self._build = found, None

    def _give_up_on_faults(self) -> None:
        self.give_up(f"its code {_WRONG}: {self.faults[0]}")

    def _stay_eager(self, reason: str) -> None:
        self._stays_eager, self.found, self._build = True, None, None
        self._note(EventKind.EAGER, reason)

    def _note(self, kind: EventKind, reason: str) -> None:
        self._sources.journal.note(kind, reason, self.request.subgraph.name)
