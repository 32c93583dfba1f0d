"""The places that code comes from, in order: a packed model, memory, the disk and shared caches, and a compiler."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_modcache.backends.base import with_defaults
from torch_modcache.cache import failures, memory
from torch_modcache.cache.code import LoadedCode, explain_code_miss
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.cache.verdict import Verdict
from torch_modcache.compiler import builds
from torch_modcache.compiler.job import Job
from torch_modcache.compiler.packed_code import PackedCode
from torch_modcache.compiler.request import CodeKey, CodeRequest
from torch_modcache.compiler.targets import backends_for
from torch_modcache.digests import digest, digest_json
from torch_modcache.errors import summarize
from torch_modcache.options import Options
from torch_modcache.plan.preparation import Preparation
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

    def search(self, request: CodeRequest, faults: Sequence[str]) -> Found | Missing | Impossible:
        """`faults` are those of the builds that are known to be wrong, and so are passed over."""
        if self._packed and (found := self._from_packed(self._packed, request)):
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
            if not backend.stored and (obstacle := backend.unavailable(target)):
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
        job = Job(
            label=label,
            parts=key.parts,
            graph=request.graph,
            device=request.device.target,
            examples=request.examples,
            frozen=request.frozen_for(key.backend),
            origins=request.origins,
            tolerance=request.tolerance,
            faults=faults,
            replaces_entry=is_unloadable,
        )
        return builds.start(key.backend, job, self._store if key.backend.stored else None)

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
        if self._store and key.backend.stored and not self._store.get(key.name):
            self._store.put(key.name, code.entry)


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
