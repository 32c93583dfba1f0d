"""The places that code comes from, in order: a packed model, memory, the disk and shared caches, and a compiler."""

import contextlib
import enum
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch_modcache.backends import resolve_backend
from torch_modcache.backends.base import with_defaults
from torch_modcache.cache import failures, measurements, memory
from torch_modcache.cache.code import LoadedCode, explain_code_miss
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.cache.verdict import Verdict
from torch_modcache.compiler import builds, contest, process
from torch_modcache.compiler.job import Built, Job
from torch_modcache.compiler.packed_code import PackedCode
from torch_modcache.compiler.request import CodeKey, CodeRequest
from torch_modcache.compiler.targets import backends_for
from torch_modcache.digests import digest, digest_json
from torch_modcache.errors import summarize
from torch_modcache.options import Options
from torch_modcache.plan.preparation import Preparation
from torch_modcache.process.concurrency import Task
from torch_modcache.reporting.journal import EventKind, Journal


class Origin(enum.StrEnum):
    PENDING = enum.auto()
    EAGER = enum.auto()  # there is no code, and none is coming
    PACKED = enum.auto()
    MEMORY = enum.auto()
    DISK = enum.auto()
    REMOTE = enum.auto()
    COMPILED = enum.auto()


class Found(NamedTuple):
    key: CodeKey
    code: LoadedCode
    origin: Origin
    has_won_a_contest: bool = False


class Missing(NamedTuple):
    """No cache has the code, but this key's back end can compile it."""

    key: CodeKey
    obstacles: list[str]  # of the back ends that would have been preferred
    has_a_successor: bool  # whether another back end could take over if this one fails


class Impossible(NamedTuple):
    reason: str


class CodeSources:
    def __init__(
        self, options: Options, store: DiskStore | None, journal: Journal, packed: PackedCode | None = None
    ) -> None:
        self.options, self.journal = options, journal
        self._store, self._packed = store, packed
        self._unloadable: set[str] = set()  # the names of stored entries that have failed to load here
        self._failed: dict[str, str] = {}  # why a back end could not build the code of this name
        self._built_elsewhere: dict[str, Task[Built]] = {}
        self._start_time = time.time()

    def search(self, request: CodeRequest, faults: Sequence[str]) -> Found | Missing | Impossible:
        """`faults` are those of the builds that are known to be wrong, and so are passed over."""
        if self._packed and (found := self._from_packed(self._packed, request)):
            return found
        if not faults and (found := self.winning_rival(request)):
            return found
        obstacles, target = [], request.device.target
        backends = backends_for(self.options, request.device)
        for backend in backends:
            has_a_successor = backend is not backends[-1]
            if self._packed and not self._packed.may_write_files:
                if not (without_files := backend.without_files()):
                    obstacles.append(f"{backend.name} would write the graph to disk, and allow_compile is not set")
                    continue
                backend = with_defaults(without_files)
            if not (backend.stored and backend.loads_when_unavailable) and (obstacle := backend.unavailable(target)):
                if backend.stored and has_a_successor:
                    self.journal.warn_once(obstacle, f"a slower back end takes over: {obstacle}")
                obstacles.append(obstacle)
                continue
            key = request.key_for(backend)
            if found := self._from_memory(key, faults) or self._from_store(request, key, faults):
                return found
            if self.options.cached_only:
                cause = explain_code_miss(self._store, key.parts)
                obstacles.append(f"cached_only is set, and the cache has no code of {backend.name} ({cause})")
                continue
            may_hand_over = has_a_successor and not self.options.strict
            failure = may_hand_over and (self._failed.get(key.name) or failures.recall(self._store, key.parts))
            if not (obstacle := failure or backend.unavailable(target)):
                return Missing(key, obstacles, has_a_successor)
            if has_a_successor and (failure or target != "cpu"):
                self.journal.warn_once(obstacle, f"a slower back end takes over: {obstacle}")
            obstacles.append(obstacle)
        return Impossible("; ".join(obstacles))

    def compile(self, request: CodeRequest, missing: Missing, faults: Sequence[str]) -> builds.Build:
        key, label = missing.key, request.subgraph.name
        is_unloadable = key.name in self._unloadable
        cause = "the cached code does not load here" if is_unloadable else explain_code_miss(self._store, key.parts)
        self.journal.note(EventKind.MISS, "; ".join([cause, *missing.obstacles]), label)
        if task := self._built_elsewhere.pop(key.name, None):
            return builds.Build(task, True)
        return builds.start(key.backend, self.job_for(request, key, faults), self._store_for(key))

    def job_for(self, request: CodeRequest, key: CodeKey, faults: Sequence[str] = ()) -> Job:
        return Job(
            label=request.subgraph.name,
            parts=key.parts,
            graph=request.graph,
            device=request.device.target,
            examples=request.examples,
            frozen=request.frozen_for(key.backend),
            origins=request.origins,
            tolerance=request.tolerance,
            faults=faults,
            replaces_entry=key.name in self._unloadable,
            wants_all_trials=self.options.check,
        )

    def key_without_compiler(self, request: CodeRequest) -> CodeKey | None:
        """That of the first choice, if it generates no machine code and this process does not have its code yet."""
        backend = backends_for(self.options, request.device)[0]
        if (
            request.subgraph.eager_reason
            or backend.generates_machine_code
            or backend.unavailable(request.device.target)
        ):
            return None
        key = request.key_for(backend)
        return None if memory.code.get(key.in_memory) or key.name in self._unloadable or not backend.stored else key

    @contextlib.contextmanager
    def built_elsewhere(self, tasks: Mapping[str, Task[Built]]) -> Iterator[None]:
        """Meanwhile, `compile` takes the task with the code's name in place of a build."""
        self._built_elsewhere.update(tasks)
        try:
            yield
        finally:
            for name in tasks:
                self._built_elsewhere.pop(name, None)

    def store_if_absent(self, name: str, entry: Entry) -> None:
        if self._store and not self._store.get(name):
            self._store.put(name, entry)

    def start_contest(self, request: CodeRequest) -> Task[Built] | None:
        """None if there has been one, or can be none."""
        first, rival = self._key_to_beat(request), resolve_backend(contest.RIVAL)
        if not first or self.options.cached_only or self.measurement(request):
            return None
        if rival.unavailable(request.device.target) or not process.can_isolate(rival):
            return None
        key = request.key_for(rival)
        job = contest.Contest(
            **vars(self.job_for(request, key)),
            first_choice=first.backend.name,
            frozen_for_first_choice=request.frozen_for(first.backend),
            contest_parts=contest.contest_parts(first),
        )
        return process.submit(rival, job, self._store_for(key))

    def end_contest(self, request: CodeRequest, built: Built) -> None:
        """Keeps the times, and a winner's code, in this process too."""
        header = dict(built.entry.header)
        self.keep_times(request, seconds := header.pop("seconds"))
        self.journal.compiles += built.compiled_here
        if (first := self._key_to_beat(request)) and contest.has_rival_won(seconds, first.backend.name):
            _load(request, request.key_for(resolve_backend(contest.RIVAL)), Entry(header, built.entry.payload))

    def keep_times(self, request: CodeRequest, seconds: dict[str, float]) -> None:
        if first := self._key_to_beat(request):
            measurements.keep(self._store, contest.contest_parts(first), seconds)

    def measurement(self, request: CodeRequest) -> measurements.Measurement | None:
        first = self._key_to_beat(request)
        return measurements.recall(self._store, contest.contest_parts(first)) if first else None

    def winning_rival(self, request: CodeRequest) -> Found | None:
        """Its code, if a cache has that. Training keeps to what was known before its wrapper was made."""
        if not (measured := self.measurement(request)) or (request.plan.training and measured.time > self._start_time):
            return None
        if not contest.has_rival_won(measured.seconds, backends_for(self.options, request.device)[0].name):
            return None
        key = request.key_for(resolve_backend(contest.RIVAL))
        found = self._from_memory(key, ()) or self._from_store(request, key, ())
        return found._replace(has_won_a_contest=True) if found and found.code.verdict.has_code else None

    def _key_to_beat(self, request: CodeRequest) -> CodeKey | None:
        """That of the first choice, unless the user has named it or its code is generated already."""
        first, *others = backends_for(self.options, request.device)
        is_open = others and not (self._packed or first.generates_machine_code)
        return request.key_for(first) if is_open and contest.is_open_to_rivals(request.plan) else None

    def collect(self, request: CodeRequest, key: CodeKey, build: builds.Build, faults: Sequence[str]) -> Found:
        """Loads what a finished build has made, or raises its error."""
        built, origin = build.task.result(), origin_of(build)
        known = self._from_memory(key, faults)
        code = (
            known.code
            if known
            else _load(request, key, built.entry, built.function if build.is_ours or not key.device else None)
        )
        self.journal.compiles += origin is Origin.COMPILED
        self._unloadable.discard(key.name)
        self._fill_store(key, code)
        return Found(key, code, origin)

    def hand_over(self, key: CodeKey, reason: str) -> None:
        """From now on, the search passes over this key's back end."""
        self._failed[key.name] = reason
        failures.keep(self._store, key.parts, reason)

    def keep_verdict(self, key: CodeKey, code: LoadedCode) -> None:
        if self._store and memory.code.get(key.in_memory) is code:
            self._store.amend(key.name, code.entry)

    def _from_packed(self, packed: PackedCode, request: CodeRequest) -> Found | None:
        for backend, entry, obstacle in packed.candidates(request):
            if backend and not obstacle:
                # A key of its own, so that no wrapper with a disk cache ever finds it.
                parts = entry.header["parts"]
                name = f"packed-{digest_json([parts, digest(entry.payload)])}"
                key = CodeKey(backend, parts, name, request.device.name)
                try:
                    code = memory.code.get(key.in_memory) or _load(
                        request, key, entry, in_memory=not packed.may_write_files
                    )
                    return Found(key, code, Origin.PACKED)
                except Exception as error:
                    obstacle = summarize(error)
            message = f"the packed code does not fit this machine ({obstacle})"
            self.journal.note(EventKind.MISS, message, request.subgraph.name)
            self.journal.warn_once("packed code", f"{message}, so the model runs from its graphs")
        return None

    def _from_memory(self, key: CodeKey, faults: Sequence[str]) -> Found | None:
        code = memory.code.get(key.in_memory)
        if not (code and code.verdict.knows_of(faults)):
            return None
        self._fill_store(key, code)
        return Found(key, code, Origin.MEMORY)

    def _from_store(self, request: CodeRequest, key: CodeKey, faults: Sequence[str]) -> Found | None:
        if not self._store or key.name in self._unloadable:
            return None
        entry = self._store.get(key.name)
        if not (entry and Verdict.of(entry).knows_of(faults)):
            return None
        try:
            code = _load(request, key, entry)
        except Exception as error:
            # The entry stays until a build replaces it, since the fault may be this process's alone.
            self._unloadable.add(key.name)
            self.journal.cache_problem(f"cached code for {request.subgraph.name} does not load: {summarize(error)}")
            return None
        return Found(key, code, Origin.REMOTE if key.name in self._store.fetched else Origin.DISK)

    def _fill_store(self, key: CodeKey, code: LoadedCode) -> None:
        """The code may have been made for a wrapper with another cache folder."""
        if key.backend.stored:
            self.store_if_absent(key.name, code.entry)

    def _store_for(self, key: CodeKey) -> DiskStore | None:
        return self._store if key.backend.stored else None


def origin_of(build: builds.Build) -> Origin:
    if not build.task.done() or build.task.cancelled():
        return Origin.PENDING
    if build.task.exception():
        return Origin.EAGER
    if not build.task.result().compiled_here:
        return Origin.DISK
    return Origin.COMPILED if build.is_ours else Origin.MEMORY


def _load(
    request: CodeRequest, key: CodeKey, entry: Entry, function: Any = None, in_memory: bool = False
) -> LoadedCode:
    verdict, preparation = Verdict.of(entry), entry.header.get("preparation")
    if function is None and verdict.has_code:
        load = key.backend.load_in_memory if in_memory else key.backend.load
        function = load(entry.payload, request.graph, request.device.target)
    code = LoadedCode(function, entry, verdict, preparation and Preparation.from_json(preparation))
    memory.code.put(key.in_memory, code)
    return code
