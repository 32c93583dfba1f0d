"""Compares a plan with the plain model. Tracing can take another branch than eager does, or lose a gradient."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.checking.distance import without_padding
from torch_modcache.checking.samples import other_sizes
from torch_modcache.checking.tolerance import find_difference, tolerance_against_the_model
from torch_modcache.errors import CaptureError, CheckError, NoDeviceError, failures_contained, summarize
from torch_modcache.executor.results import require_own_memory
from torch_modcache.executor.schedule import Schedule
from torch_modcache.executor.side_effects import RandomState, tensors_restored
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.executor.training import sized_plan_for
from torch_modcache.guards.call import Call
from torch_modcache.guards.changes import outcome_of
from torch_modcache.guards.observation import Observation
from torch_modcache.guards.stream import can_stream
from torch_modcache.guards.structure import Flattened
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Plan
from torch_modcache.planning import tracing_process
from torch_modcache.planning.behaviour import Behaviour, behaviour_of, with_gradients
from torch_modcache.planning.binding import Binding
from torch_modcache.planning.channels_last import ChannelsLastConvolutions, trains_channels_last
from torch_modcache.planning.stand_ins import StandIns
from torch_modcache.process.garbage import free_memory_returned
from torch_modcache.spans import exact_copy

_OTHER_SIZES = 2

# From the inputs and the weights to every value of the plan.
Compute = Callable[[list[torch.Tensor], list[torch.Tensor]], list[Any]]


class EagerRefuses(CaptureError):
    """The plain model raises for the call, so there is nothing to compare with."""


class Comparison:
    """Runs one call both ways, and leaves its inputs, the model and the random state as they are."""

    def __init__(
        self,
        model: torch.nn.Module,
        binding: Binding,
        sized: SizedPlan,
        call: Call,
        inputs: list[torch.Tensor],
        state: list[torch.Tensor],
    ) -> None:
        self._model, self._binding, self._sized, self._call = model, binding, sized, call
        self._plan = plan = sized.router.plan
        self._sources = [*inputs, *state]
        padding = binding.precision and binding.precision.choice.padding
        self._tokens = padding.tokens(inputs) if padding else None
        constants = [f"constant {number}" for number in range(len(plan.constants))]
        self._names = [*(f"input {number}" for number in range(len(inputs))), *plan.weights, *constants]
        self._changed = [target for target, _ in plan.updates]
        self._trainable = plan.training.trainable if plan.training else []
        # Stand-ins take torch's attention modules off their fast path, whose result has another layout.
        self._has_strides = can_stream(model) or all(n < len(inputs) for n in (*self._changed, *self._trainable))

    def difference(self, compute: Compute, tolerance: float, at_hand: Any = None) -> str | None:
        """`at_hand` is an outcome of the plain model's for this call. If that agrees, the model need not run again."""
        require_own_memory(self._changed, self._sources)
        try:
            planned = self._behaviour(partial(self._run_plan, compute))
        except (CaptureError, NoDeviceError):
            raise
        except Exception as error:
            failure = f"it fails with {summarize(error.__cause__ or error)}"
            planned = Behaviour({}, {})
        if not planned.facts:
            self._eager_behaviour()  # which raises if the input is at fault
            return failure
        earlier = None if at_hand is None or self._changed or self._plan.random else self._behaviour_in(at_hand)
        # It may come from an earlier state, such as that of a first-call flag, so it cannot prove a difference.
        if earlier and not self._plan.training and not _differ(planned, earlier, tolerance):
            return None
        theirs = self._eager_behaviour()
        # A second run can overrule it only if that is the program's own too.
        if earlier and tracing_process.is_copy() and _differ(theirs, earlier, tolerance):
            raise tracing_process.Unlike("another result than the program's own")
        if other_fact := planned.first_other_fact(theirs):
            return other_fact
        compared = theirs.tensors
        if trains_channels_last(self._plan) and self._gradients_agree_in_either_layout(planned, theirs, tolerance):
            compared = {name: compared[name] for name in sorted(compared.keys() - theirs.gradients.keys())}
        return find_difference(
            planned.tensors, compared.items(), lambda: self._eager_behaviour().tensors.items(), tolerance
        )

    def _gradients_agree_in_either_layout(self, planned: Behaviour, theirs: Behaviour, tolerance: float) -> bool:
        """Without any allowance for noise. Rounding flips a few ReLUs, which moves gradients far more than results."""
        if not find_difference(planned.tensors, theirs.gradients.items(), None, tolerance):
            return True
        try:
            with ChannelsLastConvolutions():
                relaid = self._eager_behaviour().gradients
        except EagerRefuses:  # as a `view` of such an image does
            return False
        is_complete = relaid.keys() == theirs.gradients.keys()
        return is_complete and not find_difference(planned.tensors, relaid.items(), None, tolerance)

    def _behaviour_in(self, outcome: Any) -> Behaviour:
        parts = Flattened(outcome, self._binding.shared, self._call.parts.containers)
        behaviour = behaviour_of(parts, parts.tensors, dict(zip(self._names, self._sources, strict=True)), [], True)
        return with_gradients(behaviour, [], {}) if self._plan.training else self._without_padding(behaviour)

    def _without_padding(self, behaviour: Behaviour) -> Behaviour:
        """A lowered precision is chosen without regard to the results there."""
        tensors = {name: without_padding(tensor, self._tokens) for name, tensor in behaviour.tensors.items()}
        return Behaviour(behaviour.facts, tensors)

    def _eager_behaviour(self) -> Behaviour:
        try:
            return self._behaviour(self._run_eagerly)
        except CaptureError:
            raise
        except Exception as error:
            raise EagerRefuses(f"running the plain model again failed with {summarize(error)}") from None

    def _behaviour(self, run: Callable[[list[torch.Tensor], StandIns], Flattened]) -> Behaviour:
        sources = list(self._sources)
        for value in self._changed:
            sources[value] = exact_copy(sources[value])
        for value in self._trainable:
            sources[value] = sources[value].detach().requires_grad_()
        first = len(self._plan.inputs)
        stand_ins = StandIns(self._sources[first:], sources[first:])
        named = dict(zip(self._names, sources, strict=True))
        random = RandomState(subgraph.home for subgraph in self._plan.subgraphs) if self._plan.random else None
        try:
            outcome = run(sources, stand_ins)
            results = stand_ins.of(outcome.tensors)
            behaviour = behaviour_of(
                outcome, results, named, [self._names[n] for n in self._changed], self._has_strides
            )
            if random:
                behaviour.tensors["the random state"] = torch.get_rng_state()
            if not self._plan.training:
                return self._without_padding(behaviour)
            # A checkpoint runs its part again in the backward pass, and there on the model's own buffers.
            with internals.DisableAutocast(), tensors_restored(self._sources[n] for n in self._changed):
                return with_gradients(behaviour, results, {self._names[n]: sources[n] for n in self._trainable})
        finally:
            if random:
                random.restore()

    def _run_plan(self, compute: Compute, sources: list[torch.Tensor], _: StandIns) -> Flattened:
        inputs, state = sources[: len(self._plan.inputs)], sources[len(self._plan.inputs) :]
        containers = self._call.rebuilt(inputs)[2]
        with internals.DisableAutocast():
            outcome = self._binding.outcome(self._sized, compute(inputs, state), list(containers))
        return Flattened(outcome, self._binding.shared, containers)

    def _run_eagerly(self, sources: list[torch.Tensor], stand_ins: StandIns) -> Flattened:
        args, kwargs, containers = self._call.rebuilt(sources[: len(self._plan.inputs)])
        with stand_ins.in_place_of_the_weights():
            outcome = outcome_of(self._model.forward, args, kwargs, containers)
        return Flattened(outcome, self._binding.shared, containers)


def _differ(ours: Behaviour, earlier: Behaviour, tolerance: float) -> bool:
    """In what the earlier run shows, which has no gradients."""
    has_other_fact = any(fact != earlier.facts.get(name, fact) for name, fact in ours.facts.items())
    return has_other_fact or bool(find_difference(ours.tensors, earlier.tensors.items(), None, tolerance))


def verify(
    model: torch.nn.Module, binding: Binding, call: Call, seen: Observation | None, at_other_sizes: bool
) -> None:
    """Raises CaptureError unless the plan, on eager kernels, does what the model does. `seen` is of this very call."""
    plan, live = binding.router.plan, binding.live
    sizes = plan.sizes_for(call.layouts)
    if sizes is None or live is None:
        raise CaptureError("the trace does not cover the call that it was made from")
    tolerance = tolerance_against_the_model(plan.graphs.values())

    def compare(sizes: dict[str, int], inputs: list[torch.Tensor], at_hand: Any = None) -> None:
        sized = sized_plan_for(binding.router, sizes)
        comparison = Comparison(model, binding, sized, call, inputs, live.state)
        with free_memory_returned() if plan.training else contextlib.nullcontext():
            difference = comparison.difference(partial(_values, sized, None), tolerance, at_hand)
        if difference:
            raise CaptureError(f"the traced graph gives another result than eager: {difference}")

    inputs = inputs_to_run_again(plan, call, seen)
    with failures_contained("comparing the trace with eager"):
        compare(sizes, inputs, seen and seen.outcome)
    # A packed sequence's sizes follow from its values, so it cannot be cropped.
    for other in islice(
        _sizes_to_try(binding, sizes), _OTHER_SIZES if at_other_sizes and not call.batch_carriers else 0
    ):
        # Cropped or repeated inputs need not make sense, such as an index into a row that is gone.
        with contextlib.suppress(EagerRefuses, RuntimeError):
            compare(other, [_resized(tensor, spec, other) for tensor, spec in zip(inputs, plan.inputs, strict=True)])


def inputs_to_run_again(plan: Plan, call: Call, seen: Observation | None) -> list[torch.Tensor]:
    """Positions are as they were before the call, or a static cache would be written past its end."""
    earlier = {value: seen.positions[value] for value, _ in plan.updates if seen and value in seen.positions}
    return [earlier.get(value, tensor) for value, tensor in enumerate(call.tensors)]


def check_call(
    model: torch.nn.Module, binding: Binding, sized: SizedPlan, call: Call, state: list[torch.Tensor]
) -> None:
    """Raises CheckError unless the call, with the code and the devices that it has now, does what the model does."""
    devices = [one.route.device for one in sized.schedule.subgraphs]
    tolerance = tolerance_against_the_model(sized.router.plan.graphs.values(), devices)
    compute = partial(_values, sized, sized.schedule)
    with contextlib.suppress(EagerRefuses):  # the call itself will raise
        if difference := Comparison(model, binding, sized, call, call.tensors, state).difference(compute, tolerance):
            raise CheckError(f"{type(model).__name__} does not behave as the plain model does: {difference}")


def _values(
    sized: SizedPlan, schedule: Schedule | None, inputs: list[torch.Tensor], state: list[torch.Tensor]
) -> list[Any]:
    values: list[Any] = sized.compute(schedule, inputs, state, in_place=True).values  # on copies
    return values


def _sizes_to_try(binding: Binding, sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    plan = binding.router.plan
    # On an accelerator an index out of range would be fatal, and sizes that no caller has used could cause one.
    if all(subgraph.home == "cpu" for subgraph in plan.subgraphs):
        yield from filter(plan.allows, other_sizes(sizes))


def _resized(tensor: torch.Tensor, spec: TensorSpec, sizes: Mapping[str, int]) -> torch.Tensor:
    """Cropped or repeated along each dimension, so that masks and indices keep their kind of values."""
    shape, strides = ([evaluate(number, sizes) for number in part] for part in (spec.shape, spec.strides))
    if shape == list(tensor.shape) and strides == list(tensor.stride()):
        return tensor
    values = tensor.detach()
    stored = [min(size, 1) if stride == 0 else size for size, stride in zip(shape, strides, strict=True)]
    for dim, size in enumerate(stored):
        values = values.index_select(dim, torch.arange(size, device=tensor.device) % max(values.shape[dim], 1))
    return values.new_empty_strided(stored, strides).copy_(values).as_strided(shape, strides)
