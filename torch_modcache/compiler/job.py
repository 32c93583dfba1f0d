"""Compiling one subgraph and checking its code, once, whichever process gets there first."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache.backends.base import BaseBackend, builds_of
from torch_modcache.backends.protocol import Code, Preparation
from torch_modcache.cache.code import code_name
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.cache.verdict import Verdict
from torch_modcache.checking.code import Trials, WrongResult
from torch_modcache.checking.samples import Origins, bytes_needed
from torch_modcache.checking.threads import THREAD_COUNTS
from torch_modcache.errors import CompileError, summarize
from torch_modcache.plan.expressions import Expression
from torch_modcache.plan.graph import Function, Graph
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import hold

TIME_LIMIT_SECONDS = 900
# Of inputs and results. Up to here all the trials take milliseconds, so code has them whatever its back end.
_BYTES_OF_A_SMALL_GRAPH = 2**18


class Built(NamedTuple):
    entry: Entry
    compiled_here: bool  # False: another process had just done it
    function: Any = None  # if this process has loaded it already


@dataclass(frozen=True)
class Job:
    """All that a compiler is told: operators and shapes, and no tensor."""

    label: str
    parts: dict[str, str]
    graph: Graph
    device: str
    examples: dict[str, int]
    frozen: list[int]  # positions among the arguments
    origins: Origins
    tolerance: float
    faults: Sequence[str]  # of the builds that are known to be wrong
    replaces_entry: bool  # whether the cache has code under this key that does not load here
    wants_all_trials: bool = False

    @property
    def name(self) -> str:
        return code_name(self.parts)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "graph": self.graph.to_json(), "origins": self.origins.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Job":
        return cls(**{**data, "graph": Graph.from_json(data["graph"]), "origins": Origins.from_json(data["origins"])})

    def run(self, backend: BaseBackend, store: DiskStore | None) -> Built:
        if store is None:
            return self._build(backend)
        if self.replaces_entry:  # on this disk only, since the hosts that share it can load it
            built = self._build(backend)
            store.local().put(self.name, built.entry)
            return built
        # Half the limit, so that after waiting in vain for a stopped process there is time left to compile.
        with store.lock(self.name, TIME_LIMIT_SECONDS / 2):
            if (entry := store.get(self.name)) and Verdict.of(entry).knows_of(self.faults):
                return Built(entry, False)
            built = self._build(backend)
            store.put(self.name, built.entry)
        return built

    def _build(self, backend: BaseBackend) -> Built:
        """Tries ever more cautious builds, until one agrees with torch on generated inputs."""
        faults, error = list(self.faults), None
        for build in builds_of(backend)[len(faults) :]:
            try:
                code = self.compile(build)
            except Exception as failure:
                if not faults:
                    raise
                faults.append(error := summarize(failure))
                continue
            if backend.embeds_weights:  # it can be tried only once it has its weights
                return Built(self._entry(code, Verdict(tuple(faults))), True)
            function = backend.load(code.data, self.graph, self.device)
            try:
                samples = self.try_code(backend, with_preparation(function, code.preparation), code.conditions)
                verdict = Verdict(tuple(faults), samples=samples, lacks_trials=self._is_spared_trials(backend))
                return Built(self._entry(code, verdict), True, function)
            except WrongResult as wrong:
                faults.append(str(wrong))
        if error:  # which may pass, so it is not recorded
            raise CompileError(f"{faults[0]}, and a more cautious build failed: {error}")
        return Built(self._entry(Code(b""), Verdict(tuple(faults), has_code=False)), True)

    def compile(self, backend: BaseBackend) -> Code:
        if self.frozen:
            return backend.compile_frozen(self.graph, self.device, self.examples, self.frozen)
        return backend.compile(self.graph, self.device, self.examples)

    def try_code(self, backend: BaseBackend, function: Function, conditions: list[Expression]) -> int:
        """Returns the number of samples, or raises WrongResult."""
        if is_torch_itself(function, self.graph):
            return 0
        is_spared = self._is_spared_trials(backend)
        if is_spared and not self.graph.symbols:
            return 0
        trials, serves = Trials(self.graph, self.origins, self.tolerance), partial(hold, conditions)
        if is_spared:
            return trials.run(function, self.examples, serves, [], [torch.get_num_threads()], other_size_count=1)
        # Code that is not stored, such as torch.compile's, would be compiled afresh for each count.
        thread_counts = THREAD_COUNTS if backend.stored else [torch.get_num_threads()]
        return trials.run(function, self.examples, serves, thread_counts=thread_counts)

    def _is_spared_trials(self, backend: BaseBackend) -> bool:
        """Kernels that were tested beforehand need only the comparison in their first call, and one at other sizes."""
        is_large = bytes_needed(self.graph, self.examples) > _BYTES_OF_A_SMALL_GRAPH
        return is_large and not (backend.generates_machine_code or self.wants_all_trials)

    def _entry(self, code: Code, verdict: Verdict) -> Entry:
        header = {"label": self.label, "parts": self.parts, "conditions": code.conditions, "notes": code.notes}
        header |= {"preparation": code.preparation.to_json()} if code.preparation else {}
        return verdict.attached_to(Entry(header, code.data))


def is_torch_itself(function: Any, graph: Graph) -> bool:
    """Whether the function is just what it would be compared with."""
    return type(function) is Interpreter and function.graph == graph


def with_preparation(function: Function, preparation: Preparation | None) -> Function:
    """The code as a function of the graph's own arguments."""
    return _WithPreparation(function, preparation) if preparation else function


class _WithPreparation:
    """Trials keep their weights from one sample to the next, so these are prepared once."""

    def __init__(self, function: Function, preparation: Preparation) -> None:
        self._function, self._preparation = function, preparation
        self._weights: list[torch.Tensor] = []
        self._prepared: list[torch.Tensor] = []

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        weights = [arguments[position] for position in self._preparation.reads]
        if list(map(id, weights)) != list(map(id, self._weights)):
            self._weights, self._prepared = weights, self._preparation.prepare(weights)
        return self._function([*[arguments[position] for position in self._preparation.keeps], *self._prepared])
