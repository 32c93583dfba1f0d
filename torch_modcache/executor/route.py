"""One subgraph of a plan on one device: whether it can run there now, and with what."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch

from torch_modcache.cache.code import LoadedCode
from torch_modcache.cache.encrypted import EncryptedCodeCache
from torch_modcache.checking.samples import bytes_needed
from torch_modcache.compiler.job import is_torch_itself
from torch_modcache.compiler.sources import Found
from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.devices import Device
from torch_modcache.devices.health import Health, epoch
from torch_modcache.executor.engines import EngineBuildFailed, Engines
from torch_modcache.executor.first_run import FirstRunCheck, Trust, placed_for
from torch_modcache.executor.prepared import Frozen
from torch_modcache.executor.runnable import Runnable, Runner
from torch_modcache.executor.transfers import WeightCopies
from torch_modcache.native.draws import call_with_quick_draws
from torch_modcache.native.running import ProgramFunction, ProgramSequence, Timing
from torch_modcache.passes.retarget import retarget
from torch_modcache.plan.graph import Function
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import Plan, Subgraph


class Route:
    def __init__(
        self,
        plan: Plan,
        subgraph: Subgraph,
        device: Device,
        keeps_weights: bool,
        engine_cache: EncryptedCodeCache | None,
    ) -> None:
        self.subgraph, self.device = subgraph, device
        self.is_away = device.torch_device != subgraph.home
        self.keeps_weights = keeps_weights
        self.weight_copies = WeightCopies()
        self.seconds: float | None = None  # of its latest run by itself
        self._stage: tuple[ProgramSequence, int] | None = None  # which times its program
        self.rejection: str | None = None  # why the device's own runtime will never run it
        # Trouble of this subgraph alone, above all a lack of memory, which others on the device may not have.
        self.own_health = Health(partial(_diagnose, device, plan, subgraph))
        self._plan, self._engine_cache = plan, engine_cache
        self._engines: Engines | None = None
        self._frozen: dict[SubgraphCode, Frozen] = {}
        self._kernels_differ = False

    @cached_property
    def weights(self) -> dict[int, int]:
        return self._plan.weights_of(self.subgraph)

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(retarget(self.at_home.graph, self.subgraph.home, self.device.torch_device))

    @cached_property
    def at_home(self) -> Interpreter:
        return Interpreter(self._plan.graphs[self.subgraph.graph])

    @cached_property
    def places(self) -> list[torch.device]:
        """Where each of its reads must be."""
        return [torch.device(spec.device) for spec in self.interpreter.graph.inputs]

    @property
    def can_compute(self) -> bool:
        """False: it could only hand the subgraph to the kernels at home."""
        return not self._kernels_differ and (self.device.runs_torch or not self.rejection)

    def time_by(self, sequence: ProgramSequence, stage: int) -> None:
        self._stage = sequence, stage

    def timing(self) -> Timing | None:
        """Of its program's latest run."""
        timing = self._stage and self._stage[0].timing(self._stage[1])
        return timing if timing and timing.seconds else None

    def obstacle(self) -> str | None:
        return self.device.health.cause or self.own_health.cause

    def runnable(self, code: SubgraphCode, sizes: Mapping[str, int], state: Sequence[torch.Tensor]) -> Runnable:
        """The best that it has now. It asks for an engine if one is missing, and does not wait for it."""
        awaited, found = code.awaited, code.found  # in this order, in case another thread collects the build
        if code.failure and not self.device.runs_torch:
            self.rejection = code.failure
        if found is None or self.rejection:
            return Runnable(Runner.EAGER_KERNELS, awaited=awaited)
        if found.key.backend.embeds_weights:
            return self._engine(code, found, self.subgraph.own_sizes(sizes), state)
        return self._code(code, found)

    def eager_kernels(self, code: SubgraphCode) -> Function:
        """How it runs without code. Another device's kernels are compared with those at home, as code is."""
        if self._kernels_differ:
            return lambda arguments: self.at_home(placed_for(self.at_home.graph, arguments))
        if self._plan.random and self.subgraph.eager_reason and self.subgraph.home == "cpu":
            return partial(self.interpreter, call=call_with_quick_draws)
        if code.kernels_agreed or not self.is_away or self.subgraph.eager_reason:
            return self.interpreter
        trust = Trust(lambda: code.kernels_agreed, partial(setattr, code, "kernels_agreed", True), self._refuse_kernels)
        return FirstRunCheck(self.interpreter, self.at_home, code.request.tolerance, trust)

    def frozen_values(self, code: SubgraphCode) -> list[int]:
        """The plan's weights from which the code prepares its own, if it reads them where they are, on the CPU."""
        preparation = found.code.preparation if (found := code.found) else None
        if not preparation or self.is_away or self.subgraph.home != "cpu":
            return []
        reads = (position - bool(self.at_home.graph.symbols) for position in preparation.reads)
        return [self.weights[position] for position in reads if position in self.weights]

    def reject(self, reason: str) -> None:
        self.rejection = reason
        epoch.advance()

    def release(self) -> None:
        """Frees what it holds on the device. Its code stays cached."""
        self.weight_copies, self._frozen = WeightCopies(), {}
        if self._engines:
            self._engines.release(bool(self.device.health.fault))

    def _code(self, code: SubgraphCode, found: Found) -> Runnable:
        loaded = found.code
        function = loaded.function
        if isinstance(function, ProgramFunction) and (self._plan.training or not self._stage):
            self.time_by(function.sequence, 0)
        if loaded.preparation:
            if (frozen := self._frozen.get(code)) is None or frozen.function is not function:
                frozen = self._frozen[code] = Frozen(function, loaded.preparation)
            function = frozen
        if loaded.verdict.agreed_in_a_call or is_torch_itself(function, self.at_home.graph):
            return Runnable(Runner.CODE, function)
        trust = Trust(
            lambda: loaded.verdict.agreed_in_a_call,
            partial(_grant, code, loaded),
            partial(code.reject, found),
        )
        return Runnable(Runner.CODE, FirstRunCheck(function, self.at_home, code.request.tolerance, trust), False)

    def _engine(
        self, code: SubgraphCode, found: Found, sizes: dict[str, int], state: Sequence[torch.Tensor]
    ) -> Runnable:
        first = len(self._plan.inputs)
        weights = {position + bool(sizes): state[value - first] for position, value in self.weights.items()}
        self._engines = self._engines or Engines(self._engine_cache, self.at_home, self.reject)
        try:
            return self._engines.runnable(code, found, weights, sizes)
        except EngineBuildFailed as failure:
            if cause := self.device.diagnose():
                self.device.health.fail(cause)
            elif "out of memory" in str(failure).lower():
                self.own_health.fail("out of memory")
            else:
                self.rejection = str(failure)
            return Runnable(Runner.EAGER_KERNELS)

    def _refuse_kernels(self, fault: str) -> None:
        self._kernels_differ = True
        self.reject(f"{self.device.name} computes it differently from torch: {fault}")


def _grant(code: SubgraphCode, loaded: LoadedCode) -> None:
    code.record(loaded, agreed_in_a_call=True)
    epoch.advance()  # so that the next schedule has the code without its check


def _diagnose(device: Device, plan: Plan, subgraph: Subgraph) -> str | None:
    """Probes for room for all that the subgraph reads and writes."""
    return device.diagnose(max(bytes_needed(plan.graphs[subgraph.graph], subgraph.own_sizes(plan.examples)), 1))
