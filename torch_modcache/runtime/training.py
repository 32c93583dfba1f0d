"""Runs a plan whose results have gradients. Each step is one node of autograd's graph, with a backward step of its own.

Everything that a step writes goes to the plain model's device at once. So either direction can fail over by itself,
and the optimizer only ever sees the model's own parameters.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.capture.call import ORDINARY_TENSORS
from torch_modcache.devices.health import epoch
from torch_modcache.plan.derivatives import call_differentiably
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import Backward
from torch_modcache.runtime.faults import Failure, Unavailable
from torch_modcache.runtime.layouts import Layout, conform, relaid
from torch_modcache.runtime.program import Computed, InputRefused, Program, fetch
from torch_modcache.runtime.router import Itinerary, Router
from torch_modcache.runtime.side_effects import RandomState
from torch_modcache.runtime.transfers import transfer

Gradients = list[torch.Tensor | None]


def program_for(router: Router, sizes: dict[str, int], plainly: bool = False) -> Program:
    """`plainly`: its `compute_plainly` must give gradients too."""
    if not router.plan.training:
        return Program(router, sizes)
    return (_PlainTrainingProgram if plainly else TrainingProgram)(router, sizes)


class TrainingProgram(Program):
    def __init__(self, router: Router, sizes: dict[str, int]) -> None:
        super().__init__(router, sizes)
        assert router.plan.training
        self._training = router.plan.training
        self._reverses = {int(at): _Reverse(self, backward) for at, backward in self._training.backward.items()}

    def compute(self, itinerary: Itinerary, inputs: list[torch.Tensor], state: list[torch.Tensor]) -> Computed:
        plan, values = self.router.plan, self._start(inputs, state)
        # The backward pass needs these as they are now, and `finish` will overwrite them.
        originals = {target: values[target] for target, _ in plan.updates}
        for target, tensor in originals.items():
            values[target] = relaid(tensor, tensor.stride())
        random = RandomState(step.home for step in plan.steps) if plan.random else None
        try:
            for position in range(self._training.first_backward_step):
                if reverse := self._reverses.get(position):
                    results = _Node.apply(reverse, position, values, state, *[values[n] for n in reverse.sources])
                    for value, tensor in zip(reverse.results, results, strict=True):
                        values[value] = tensor
                elif position in self._training.live:
                    self._run_under_autograd(position, values)
                else:
                    with torch.no_grad():
                        self.run_step(position, values, state)
                for value in plan.dead_after[position]:
                    values[value] = None
        except BaseException:
            if random:
                random.restore()
            raise
        for target, tensor in originals.items():
            values[target] = tensor
        # After a fault the later legs are others, so code is known to have run only where both itineraries have it.
        legs = zip(itinerary.legs[: self._training.first_backward_step], self.itinerary.legs, strict=False)
        return Computed(values, any(before.compiled and after.compiled for before, after in legs))

    def finish(self, values: list[Any]) -> list[torch.Tensor]:
        flagged = zip(super().finish(values), self._training.differentiable, strict=True)
        return [tensor.detach() if tensor.requires_grad and not flag else tensor for tensor, flag in flagged]

    def run_step(self, position: int, values: Any, state: list[torch.Tensor]) -> None:
        """Tries one device after another."""
        carrier, read, writes, _ = self._steps[position]
        failures = 0
        while True:
            itinerary = self.itinerary
            leg = itinerary.legs[position]
            try:
                if not leg.health.available:
                    raise Unavailable
                away = leg.route.away
                results = leg.function([*carrier, *(fetch(leg, values, {}) if away else read(values))])
                for layout, tensor in zip(writes, results, strict=True):
                    tensor = transfer(tensor, layout.device) if away else tensor.detach()
                    values[layout.value] = conform(tensor, layout)
                return
            except Exception as error:
                failure = Failure.of(error)
            failures += 1
            self._account_for(failure, itinerary, position, values, failures)
            self.settle(state, mid_call=True)

    def run_backward_step(self, position: int, values: Any, state: list[torch.Tensor]) -> None:
        if self.itinerary.epoch != epoch.value:
            self.settle(state, mid_call=True)
        self.run_step(position, values, state)

    def _interpreter(self, position: int) -> Interpreter:
        return self.itinerary.legs[position].route.interpreter

    def _run_under_autograd(self, position: int, values: list[Any]) -> None:
        carrier, read, writes, _ = self._steps[position]
        interpreter = self._interpreter(position)
        try:
            specs = interpreter.graph.inputs
            arguments = [tensor.to(spec.device) for tensor, spec in zip(read(values), specs, strict=True)]
            results = interpreter([*carrier, *arguments], call_differentiably)
        except Exception as error:
            raise InputRefused from error
        for layout, tensor in zip(writes, results, strict=True):
            values[layout.value] = conform(tensor.to(layout.device), layout)


class _PlainTrainingProgram(TrainingProgram):
    """Runs both directions on eager kernels where the plain model has them, and asks for no code."""

    def compute_plainly(self, inputs: list[torch.Tensor], state: list[torch.Tensor]) -> list[Any]:
        return self.compute(self.itinerary, inputs, state).values

    def run_step(self, position: int, values: Any, state: list[torch.Tensor]) -> None:
        carrier, read, writes, _ = self._steps[position]
        for layout, tensor in zip(writes, self._interpreter(position)([*carrier, *read(values)]), strict=True):
            values[layout.value] = conform(tensor.detach(), layout)

    run_backward_step = run_step

    def _interpreter(self, position: int) -> Interpreter:
        return self.router.routes[position][0].at_home


class _Reverse:
    """The way back through one step."""

    def __init__(self, program: TrainingProgram, backward: Backward) -> None:
        plan, self.program, self.backward = program.router.plan, program, backward
        self.sources = [source for source, _, _ in backward.gradients]
        self.results = [result for result, _ in backward.tangents]
        self.exposed = plan.results.intersection(backward.writes)
        step, arriving = plan.steps[backward.step], {value for _, value in backward.tangents}
        self.saved = [value for value in step.reads if value not in arriving]
        self.spare = [value for value in backward.reads if value not in self.saved]  # only for computing it again
        self._sizes = {f"s{number}": program.sizes[name] for number, name in enumerate(backward.symbols)}
        specs = dict(zip(backward.writes, plan.graphs[backward.graph].output_specs, strict=True))
        specs |= {value: specs[result] for result, value in backward.tangents}
        self._tangents = {value: Layout.of(value, specs[value], self._sizes) for _, value in backward.tangents}
        for value, spec in zip(step.reads, plan.graphs[step.graph].inputs, strict=True):
            if value in arriving:
                self._tangents[value] = Layout.of(value, spec, step.own_sizes(program.sizes))

    def compiled(
        self, saved: Sequence[torch.Tensor], tangents: Gradients, state: list[torch.Tensor]
    ) -> Gradients | None:
        """None if only torch's own autograd can give the answer."""
        program, values, given = self.program, dict(zip(self.saved, saved, strict=True)), set()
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
            program.run_backward_step(self.backward.step, values, state)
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
        """Runs the step again under torch's autograd, which can differentiate twice. The step draws nothing."""
        backward, keeps_graph = self.backward, torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh names, so that no hook of the user's fires twice and no gradient passes from one source to another.
            values |= {value: values[value].view_as(values[value]) for value in self.sources}
            interpreter = Interpreter(self.program.router.plan.graphs[backward.graph])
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
    def forward(context: Any, reverse: _Reverse, position: int, values: list[Any], state: Any, *_: Any) -> Any:
        reverse.program.run_step(position, values, state)
        saved = [values[value] for value in reverse.saved]
        for value in reverse.exposed:
            # Autograd would not notice the caller changing it, and with it what is saved under another name.
            if any(internals.share_memory(values[value], other) for other in saved):
                values[value] = relaid(values[value], values[value].stride())
        context.save_for_backward(*saved)
        # Eager lets the caller change these before the backward pass, so they must not be saved in the checked way.
        context.spare = [(values[value], _version(values[value])) for value in reverse.spare]
        context.reverse, context.state = reverse, state
        context.set_materialize_grads(False)
        return tuple([values[value] for value in reverse.results])

    @staticmethod
    def backward(context: Any, *tangents: Any) -> Any:
        reverse, saved, spare = context.reverse, context.saved_tensors, context.spare
        if not internals.backward_keeps_graph():
            context.spare = None
        with internals.DisableAutocast():
            gradients = None if torch.is_grad_enabled() else reverse.compiled(saved, tangents, context.state)
            if gradients is None:
                if spare is None or any(_version(tensor) != version for tensor, version in spare):
                    raise RuntimeError(
                        "a tensor that this gradient needs has been freed or changed in place since the forward pass"
                    )
                held = zip([*reverse.saved, *reverse.spare], [*saved, *(tensor for tensor, _ in spare)], strict=True)
                gradients = reverse.recomputed(dict(held), tangents)
        return None, None, None, None, *gradients


def _is_ordinary(tangent: torch.Tensor) -> bool:
    is_batched = internals.functorch_active() or internals.is_legacy_batched(tangent)
    return type(tangent) in ORDINARY_TENSORS and tangent.layout is torch.strided and not is_batched


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else internals.version(tensor)
