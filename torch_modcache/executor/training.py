"""Runs a plan whose results have gradients. Each subgraph is one node for autograd, with its own backward subgraph.

Everything that a subgraph writes goes to the plain model's device at once. So either direction can fail over by itself,
and the optimizer only ever sees the model's own parameters.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_modcache import internals
from torch_modcache.devices.health import epoch
from torch_modcache.executor.faults import InputRefused
from torch_modcache.executor.layouts import Layout, conform, relaid
from torch_modcache.executor.router import Router
from torch_modcache.executor.run import Run
from torch_modcache.executor.sized_plan import SizedPlan, SizedSubgraph
from torch_modcache.executor.transfers import transfer
from torch_modcache.guards.call import ORDINARY_TENSORS
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import Backward
from torch_modcache.symbolic.derivatives import call_differentiably

Gradients = list[torch.Tensor | None]


def sized_plan_for(router: Router, sizes: dict[str, int]) -> SizedPlan:
    return TrainingPlan(router, sizes) if router.plan.training else SizedPlan(router, sizes)


class _Caller(NamedTuple):
    """What the backward pass needs of the forward pass's run, without its values."""

    state: list[torch.Tensor]
    is_plain: bool


class TrainingPlan(SizedPlan):
    def __init__(self, router: Router, sizes: dict[str, int]) -> None:
        super().__init__(router, sizes)
        assert router.plan.training
        self._training = router.plan.training
        self._reverses = {int(at): _Reverse(self, backward) for at, backward in self._training.backward.items()}

    def finish(self, values: list[Any], caches: Any = None) -> list[torch.Tensor]:
        flagged = zip(super().finish(values), self._training.differentiable, strict=True)
        return [tensor.detach() if tensor.requires_grad and not flag else tensor for tensor, flag in flagged]

    def run_backward(self, position: int, values: dict[int, torch.Tensor], caller: _Caller) -> None:
        if not caller.is_plain and self.schedule.epoch != epoch.value:
            self.settle(caller.state, mid_call=True)
        run = Run(None if caller.is_plain else self.schedule, values, caller.state)
        self.run_subgraphs(run, position, position + 1)

    def _forward(self, run: Run) -> None:
        # The backward pass needs these as they are now, and `finish` will overwrite them.
        originals = {target: run.values[target] for target, _ in self.plan.updates}
        for target, tensor in originals.items():
            run.values[target] = relaid(tensor, tensor.stride())
        for position in range(self._training.first_backward):
            self._advance(run, position)
            for value in self.plan.dead_after[position]:
                run.values[value] = None
        for target, tensor in originals.items():
            run.values[target] = tensor

    def _advance(self, run: Run, position: int) -> None:
        values = run.values
        if reverse := self._reverses.get(position):
            results = _Node.apply(reverse, position, run, *[values[n] for n in reverse.sources])
            for value, tensor in zip(reverse.results, results, strict=True):
                values[value] = tensor
        elif position in self._training.live:
            self._run_under_autograd(run, position)
        else:
            with torch.no_grad():
                self.run_subgraphs(run, position, position + 1)

    def _keep(self, run: Run, sized: SizedSubgraph, results: Sequence[torch.Tensor]) -> None:
        for layout, tensor in zip(sized.writes, results, strict=True):
            at_home = tensor.detach() if tensor.device == layout.device else transfer(tensor, layout.device)
            run.values[layout.value] = conform(at_home, layout)
        run.copies.clear()  # the device holds nothing between subgraphs

    def _must_start_again(self, run: Run) -> bool:
        return False  # every result is at home already

    def _run_under_autograd(self, run: Run, position: int) -> None:
        sized = self._subgraphs[position]
        if run.schedule:
            interpreter = run.schedule.subgraphs[position].route.interpreter
        else:
            interpreter = self.router.routes[position][0].at_home
        try:
            specs = interpreter.graph.inputs
            arguments = [tensor.to(spec.device) for tensor, spec in zip(sized.read(run.values), specs, strict=True)]
            results = interpreter([*self.carriers[position], *arguments], call_differentiably)
        except Exception as error:
            raise InputRefused from error
        for layout, tensor in zip(sized.writes, results, strict=True):
            run.values[layout.value] = conform(tensor.to(layout.device), layout)


class _Reverse:
    """The way back through one subgraph."""

    def __init__(self, sized: TrainingPlan, backward: Backward) -> None:
        plan, self.sized, self.backward = sized.plan, sized, backward
        self.sources = [source for source, _, _ in backward.gradients]
        self.results = [result for result, _ in backward.tangents]
        self.exposed = plan.results.intersection(backward.writes)
        subgraph, arriving = plan.subgraphs[backward.subgraph], {value for _, value in backward.tangents}
        self.saved = [value for value in subgraph.reads if value not in arriving]
        self.spare = [value for value in backward.reads if value not in self.saved]  # only for computing it again
        self._sizes = {f"s{number}": sized.sizes[name] for number, name in enumerate(backward.symbols)}
        specs = dict(zip(backward.writes, plan.graphs[backward.graph].output_specs, strict=True))
        specs |= {value: specs[result] for result, value in backward.tangents}
        self._tangents = {value: Layout.of(value, specs[value], self._sizes) for _, value in backward.tangents}
        for value, spec in zip(subgraph.reads, plan.graphs[subgraph.graph].inputs, strict=True):
            if value in arriving:
                self._tangents[value] = Layout.of(value, spec, subgraph.own_sizes(sized.sizes))

    def compiled(self, saved: Sequence[torch.Tensor], tangents: Gradients, caller: _Caller) -> Gradients | None:
        """None if only torch's own autograd can give the answer."""
        sized, values, given = self.sized, dict(zip(self.saved, saved, strict=True)), set()
        for layout, tangent in zip(self._tangents.values(), tangents, strict=True):
            if tangent is None:
                values[layout.value] = layout.zeros()
            elif not _is_ordinary(tangent):
                return None
            else:
                values[layout.value] = conform(tangent.resolve_conj().resolve_neg(), layout)
                given.add(layout.value)
        if not given:
            return [None] * len(self.sources)
        try:
            sized.run_backward(self.backward.subgraph, values, caller)
        except InputRefused:
            return None
        gradients: Gradients = []
        taken = {values[value].untyped_storage().data_ptr() for value in given}
        for _, value, reach in self.backward.gradients:
            gradient = None if given.isdisjoint(reach) else values[value]
            if gradient is not None:
                # Eager never enters a branch that gets no gradient. Zeros sent through it can come back as NaN.
                if not given.issuperset(reach) and not gradient.isfinite().all():
                    return None
                # Autograd may adopt a gradient as .grad, and add to it later.
                address = gradient.untyped_storage().data_ptr()
                gradient = gradient.clone() if address in taken else gradient
                taken.add(address)
            gradients.append(gradient)
        return gradients

    def recomputed(self, values: dict[int, torch.Tensor], tangents: Gradients) -> Gradients:
        """Runs the subgraph again under torch's autograd, which can differentiate twice. The subgraph draws nothing."""
        backward, keeps_graph = self.backward, torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh names, so that no hook of the user's fires twice and no gradient passes from one source to another.
            values |= {value: values[value].view_as(values[value]) for value in self.sources}
            interpreter = Interpreter(self.sized.plan.graphs[backward.graph])
            results = interpreter.run([values[value] for value in backward.reads], self._sizes, call_differentiably)
        written = dict(zip(backward.writes, results, strict=True))
        given: Any = {value: one for value, one in zip(self.results, tangents, strict=True) if one is not None}
        if not given:
            return [None] * len(self.sources)
        ends, starts = [written[value] for value in given], [values[value] for value in self.sources]
        return list(
            torch.autograd.grad(ends, starts, list(given.values()), create_graph=keeps_graph, allow_unused=True)
        )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, reverse: _Reverse, position: int, run: Run, *_: Any) -> Any:
        reverse.sized.run_subgraphs(run, position, position + 1)
        values = run.values
        saved = [values[value] for value in reverse.saved]
        for value in reverse.exposed:
            # Autograd would not notice the caller changing it, and with it what is saved under another name.
            if any(internals.share_memory(values[value], other) for other in saved):
                values[value] = relaid(values[value], values[value].stride())
        context.save_for_backward(*saved)
        # Eager lets the caller change these before the backward pass, so they must not be saved in the checked way.
        context.spare = [(values[value], _version(values[value])) for value in reverse.spare]
        context.reverse, context.caller = reverse, _Caller(run.state, run.schedule is None)
        context.set_materialize_grads(False)
        return tuple([values[value] for value in reverse.results])

    @staticmethod
    def backward(context: Any, *tangents: Any) -> Any:
        reverse, saved, spare = context.reverse, context.saved_tensors, context.spare
        if not internals.backward_keeps_graph():
            context.spare = None
        with internals.DisableAutocast():
            gradients = None if torch.is_grad_enabled() else reverse.compiled(saved, tangents, context.caller)
            if gradients is None:
                if spare is None or any(_version(tensor) != version for tensor, version in spare):
                    raise RuntimeError(
                        "a tensor that this gradient needs has been freed or changed in place since the forward pass"
                    )
                held = zip([*reverse.saved, *reverse.spare], [*saved, *(tensor for tensor, _ in spare)], strict=True)
                gradients = reverse.recomputed(dict(held), tangents)
        return None, None, None, *gradients


def _is_ordinary(tangent: torch.Tensor) -> bool:
    is_batched = internals.functorch_active() or internals.is_legacy_batched(tangent)
    return type(tangent) in ORDINARY_TENSORS and tangent.layout is torch.strided and not is_batched


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else internals.version(tensor)
