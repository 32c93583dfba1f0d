"""One plan of a packed model, with its weights."""

import contextlib
from collections import Counter
from functools import cached_property
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.checking.independence import REVISION, Independence, independence_of
from torch_modcache.dispatch.runner import PlanRunner
from torch_modcache.errors import DamagedFileError
from torch_modcache.executor.faults import InputRefused
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.run import Run
from torch_modcache.executor.schedule import Schedule
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.generation.steps import batched_among
from torch_modcache.guards.call import current_autocast
from torch_modcache.packing.devices import fit_to_host
from torch_modcache.packing.lean_calls import LeanCalls
from torch_modcache.packing.programs import require_operator
from torch_modcache.packing.trees import Tree, builder_of, leaves_of
from torch_modcache.packing.weights import PackedWeights, State
from torch_modcache.passes.operators import is_dense
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Plan, Subgraph
from torch_modcache.precision.monitor import PrecisionMonitor
from torch_modcache.process.garbage import return_free_memory
from torch_modcache.reporting.journal import Answer
from torch_modcache.session.session import Session
from torch_modcache.session.uses import Use

_MOST_SIZES, _MOST_SIZES_OF_A_CACHE = 512, 4


class PackedPlan:
    pending_check = None  # it was compared with its model before it was packed
    precision: PrecisionMonitor | None = None  # its precisions stay as they were packed

    def __init__(self, data: Any, graphs: dict[str, Any], weights: PackedWeights, session: Session) -> None:
        used = {Subgraph(*subgraph).graph for subgraph in data["plan"]["steps"]}
        plan = Plan.from_json({**data["plan"], "graphs": {digest: graphs[digest] for digest in used}})
        if not plan.is_consistent() or len(data["state"]) != plan.source_count - len(plan.inputs):
            raise DamagedFileError("the file's plan is malformed")
        for name in {node.operator for graph in plan.graphs.values() for node in graph.nodes}:
            require_operator(name)
        self.state, first = State(weights, list(data["state"])), len(plan.inputs)
        self._state_specs = list(map(TensorSpec.of, self.state))
        weights.changing.update(self.state.names[target - first] for target, _ in plan.updates if target >= first)
        self._lean_calls = LeanCalls(plan, self.state)
        self.result_tree = data["result"]
        self.arguments, self.autocast = dict(data["arguments"]), data["autocast"]
        self._build, self._session, self._runner = builder_of(data["result"]), session, PlanRunner(session)
        self.router = session.router_for(plan.digest, fit_to_host(plan, self.state, session.options))
        self._sized_plans: dict[tuple[int, ...], SizedPlan] = {}
        self._has_run = False
        self._stored_independence = dict(data.get("independence") or {})
        self._feeds = [name for name, _ in data["arguments"]] if "stage" in data else []

    @cached_property
    def independence(self) -> Independence:
        """As `pack` has found it, since finding it out imports torch's compiler."""
        if self._stored_independence.get("revision") == REVISION:
            return Independence(**self._stored_independence)
        plan = self.router.plan
        return independence_of(plan, batched_among(self._feeds) if self._feeds else range(len(plan.inputs)))

    @cached_property
    def is_rounded(self) -> bool:
        """Whether it computes with fewer than 32 bits anywhere."""
        graphs = self.router.plan.graphs.values()
        return any(graph.lowered or graph.dtypes() & {"bfloat16", "float16"} for graph in graphs)

    def argument_leaves(self) -> list[tuple[str, Tree]]:
        """Each under its own name, without that of the object that holds it."""
        leaves = (leaf for name, tree in self.arguments.items() for leaf in leaves_of(tree, name))
        return [(path.rpartition(".")[2], leaf) for path, leaf in leaves]

    def run(self, inputs: list[torch.Tensor], sizes: dict[str, int], caches: GrowingCaches | None = None) -> Any:
        return self._build(self.outputs(inputs, sizes, caches), self._at_sizes(sizes).numbers)

    def outputs(
        self, inputs: list[torch.Tensor], sizes: dict[str, int], caches: GrowingCaches | None = None
    ) -> list[torch.Tensor]:
        session, sized = self._session, self._at_sizes(sizes)
        use = Use(self, sized)
        with torch.no_grad(), internals.DisableAutocast() if current_autocast() else contextlib.nullcontext():
            schedule = self._runner.schedule(use, self.state)
            run = self._lean_calls.compute(sized, schedule, inputs, caches)
            run = run or self._compute_with_all_weights(use, schedule, inputs, caches)
            results = sized.finish(run.values, caches)
            results = results if caches else self._on_their_own(results, inputs)
        if not self._has_run:  # preparing the weights and checking the code have made large temporaries
            self._has_run = True
            return_free_memory()
        session.conclude(answer := Answer(results, run.ran_code, sized))
        session.journal.count(answer)
        return results

    @cached_property
    def output_specs(self) -> list[TensorSpec]:
        plan = self.router.plan
        specs = [*plan.inputs, *self._state_specs]
        specs += [spec for subgraph in plan.subgraphs for spec in plan.written_specs(subgraph)]
        return [specs[value]._replace(shape=view[0]) if view else specs[value] for value, view in plan.outputs]

    def _compute_with_all_weights(
        self, use: Use, schedule: Schedule, inputs: list[torch.Tensor], caches: GrowingCaches | None
    ) -> Run:
        state, run = self._lean_calls.whole_state(), None
        with contextlib.suppress(InputRefused):
            run = self._runner.compute(use, schedule, inputs, state, caches)
        run = run or use.sized.compute(None, inputs, state, True, caches)  # for the error of the plain model
        if not run.failures:
            self._lean_calls.take_over(use.sized, schedule, state)
        return run

    def _on_their_own(self, results: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """A view leads to all of its base, which may be a weight or something made of one."""
        callers, storages = ([tensor.untyped_storage() for tensor in some] for some in (inputs, results))
        shown: Counter[Any] = Counter()
        for tensor, storage in zip(results, storages, strict=True):
            if storage not in callers:
                shown[storage] = max(shown[storage], tensor.nbytes if tensor.is_contiguous() or is_dense(tensor) else 0)
        of_weights = self.state.weights.storages
        exposing = {one for one, size in shown.items() if one in of_weights or one.nbytes() > size}
        return [one.clone() if storage in exposing else one for one, storage in zip(results, storages, strict=True)]

    def _at_sizes(self, sizes: dict[str, int]) -> SizedPlan:
        if (sized := self._sized_plans.get(tuple(sizes.values()))) is None:
            if len(self._sized_plans) >= (_MOST_SIZES_OF_A_CACHE if self.router.plan.appends else _MOST_SIZES):
                self._sized_plans.clear()
            sized = self._sized_plans[tuple(sizes.values())] = SizedPlan(self.router, sizes)
        return sized
