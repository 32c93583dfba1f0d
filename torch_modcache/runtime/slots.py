"""Gets code for a subgraph on a device: from memory, from disk, or from a compiler."""

import os
import threading
from concurrent.futures import Future

from torch_modcache.backends import Backend, process
from torch_modcache.backends.job import Built, Job
from torch_modcache.cache.compiled import Compiled, Function, code_name, code_parts, compiled, explain_code_miss
from torch_modcache.cache.store import DiskStore, Entry
from torch_modcache.errors import CompileError, summarize
from torch_modcache.plan.expressions import Expression
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import Plan, Step
from torch_modcache.runtime.journal import Journal
from torch_modcache.runtime.options import Options

_lock = threading.RLock()
_building: dict[str, Future[Built]] = {}


class Slot:
    """The code of one distinct subgraph on one device. `function` is None until it is ready."""

    def __init__(
        self, plan: Plan, step: Step, device: str, options: Options, store: DiskStore | None, journal: Journal
    ) -> None:
        self.label, self.device = step.name, device
        self.graph = plan.graphs[step.graph]
        self.function: Function | None = None
        self.conditions: list[Expression] = []
        self.backend, self.key, self.origin = "eager", step.graph, "pending"
        self.failure: str | None = None
        self.future: Future[Built] | None = None
        self._step, self._options, self._store, self._journal = step, options, store, journal
        self._examples = {own: plan.examples[name] for own, name in zip(self.graph.symbols, step.symbols, strict=True)}

    def poll(self) -> bool:
        """Takes the next step towards having code, without waiting for another process. True once there is some."""
        with _lock:
            if self.function is None and (self.future is None or self._asked_in != os.getpid()):
                self._request()
            if self.function is None and self.future and self.future.done():
                self._collect(self.future)
        return self.function is not None

    def give_up(self, reason: str) -> None:
        """From now on the subgraph runs on eager kernels."""
        self.failure = reason
        self._use_eager_kernels(reason)

    def _use_eager_kernels(self, reason: str) -> None:
        self.backend, self.origin, self.conditions, self.future = "eager", "eager", [], None
        self.function = Interpreter(self.graph)
        self._journal.note("eager", reason, self.label)

    def _request(self) -> None:
        if self._step.eager_reason:
            self._use_eager_kernels(self._step.eager_reason)
            return
        obstacles = []
        for backend in self._options.backends_for(self.device):
            parts = code_parts(self._step.graph, backend.name, self.device, backend.target(self.device))
            self._backend, self.backend, self.key = backend, backend.name, code_name(parts)
            if self._find_cached():
                return
            if obstacle := backend.unavailable(self.device):
                obstacles.append(obstacle)
                continue
            explanation = explain_code_miss(self._store, parts)
            self._journal.note("miss", "; ".join([explanation, *obstacles]), self.label)
            self._start(backend, Job(self.label, parts, self.graph, self._examples))
            return
        self.give_up("; ".join(obstacles))

    def _find_cached(self) -> bool:
        if self.key in compiled:
            self._use(compiled[self.key], "memory")
        elif self._store and (entry := self._store.get(self.key)):
            try:
                self._use(self._load(entry), "disk")
            except Exception as error:
                self._store.remove(self.key)
                self._journal.cache_problem(f"cached code for {self.label} does not load: {summarize(error)}")
        return self.function is not None

    def _start(self, backend: Backend, job: Job) -> None:
        self._asked_in = os.getpid()
        self._asked_first = self.key not in _building
        if not self._asked_first:
            self.future = _building[self.key]
            return
        store = self._store if backend.stored else None
        if process.can_isolate(backend):
            self.future = _building[self.key] = process.submit(backend, job, store)
            self.future.add_done_callback(lambda _: _building.pop(job.name, None))
            return
        future: Future[Built] = Future()
        try:
            future.set_result(job.run(backend, store))
        except Exception as error:
            future.set_exception(CompileError(summarize(error)))
        self.future = future

    def _collect(self, future: Future[Built]) -> None:
        if error := future.exception():
            self.give_up(f"{self.backend} failed: {error}")
            return
        entry, compiled_here = future.result()
        try:
            code = compiled.get(self.key) or self._load(entry)
        except Exception as error:
            self.give_up(f"{self.backend} failed: {summarize(error)}")
            return
        counts = compiled_here and self._asked_first
        self._journal.compiles += counts
        self._use(code, "compiled" if counts else "memory" if compiled_here else "disk")

    def _load(self, entry: Entry) -> Compiled:
        function = self._backend.load(entry.payload, self.graph, self.device)
        compiled[self.key] = Compiled(function, entry)
        return compiled[self.key]

    def _use(self, code: Compiled, origin: str) -> None:
        self.function, self.origin, self.future = code.function, origin, None
        self.conditions = code.entry.header["conditions"]
        if self._store and self._backend.stored and origin != "disk" and not self._store.get(self.key):
            self._store.put(self.key, code.entry)


def _forget_builds() -> None:
    global _lock
    _lock = threading.RLock()
    _building.clear()


os.register_at_fork(after_in_child=_forget_builds)
