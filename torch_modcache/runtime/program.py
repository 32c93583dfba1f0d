"""Runs a plan."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from torch_modcache.devices import find_device
from torch_modcache.devices.health import epoch
from torch_modcache.errors import CaptureError
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.runtime.faults import Failure, Unavailable, blame_device
from torch_modcache.runtime.layouts import Layout, conform, numbers
from torch_modcache.runtime.router import Itinerary, Leg, Router
from torch_modcache.runtime.side_effects import RandomState
from torch_modcache.runtime.transfers import transfer

_TRIES_PER_ROUTE = 4


class InputRefused(Exception):
    """Eager kernels refuse the call too. The plain model should answer it, which mostly means raising."""


class _SizedStep(NamedTuple):
    carrier: list[torch.Tensor]
    read: Callable[[list[Any]], Sequence[torch.Tensor]]
    writes: list[Layout]
    dead: list[int]


class Computed(NamedTuple):
    values: list[Any]  # all that `finish` needs
    ran_code: bool  # False: every step ran on eager kernels


# Within one call: the copies that have been made of each value, by device.
Copies = dict[int, dict[torch.device, torch.Tensor]]


class Program:
    """A plan for one set of sizes, with all that follows from them worked out."""

    def __init__(self, router: Router, sizes: dict[str, int]) -> None:
        self.router, self.sizes = router, sizes
        self.itinerary = Itinerary([], -1, [], False, [], False)
        plan = router.plan
        self.numbers = {int(position): evaluate(number, sizes) for position, number in plan.numbers.items()}
        self._steps = []
        self._results: list[tuple[int, torch.device]] = []  # and where the plain model has them
        for step, dead in zip(plan.steps, plan.dead_after, strict=True):
            own = step.own_sizes(sizes)
            written = list(zip(step.writes, plan.graphs[step.graph].output_specs, strict=True))
            self._results += [(value, torch.device(spec.device)) for value, spec in written if value in plan.results]
            self._steps.append(
                _SizedStep(
                    plan.graphs[step.graph].size_carriers(list(own.values())),
                    itemgetter(*step.reads) if len(step.reads) > 1 else _few(step.reads),
                    [Layout.of(value, spec, own) for value, spec in written],
                    dead,
                )
            )
        self._blanks = [None] * (plan.value_count - plan.source_count)
        self._updates, self._random = plan.updates, plan.random
        self._outputs = [
            (value, view and (numbers(view[0], sizes), numbers(view[1], sizes), evaluate(view[2], sizes)))
            for value, view in plan.outputs
        ]
        self._fresh = sorted({value for value, _ in plan.outputs if value >= plan.source_count})

    def settle(self, state: list[torch.Tensor], mid_call: bool = False) -> Itinerary:
        self.itinerary = itinerary = self.router.settle(self.sizes, state, mid_call)
        return itinerary

    def compute(self, itinerary: Itinerary, inputs: list[torch.Tensor], state: list[torch.Tensor]) -> Computed:
        """It changes no tensor, so any step can be run again on another device."""
        values = self._start(inputs, state)
        random = RandomState(step.home for step in self.router.plan.steps) if self._random else None
        copies: Copies | None = {} if itinerary.travels else None
        steps, position, failures = self._steps, 0, 0
        ran_code = False
        while True:
            legs = itinerary.legs
            try:
                while position < len(steps):
                    carrier, read, writes, dead = steps[position]
                    leg = legs[position]
                    if not leg.health.available:
                        raise Unavailable
                    results = leg.function(
                        [*carrier, *(read(values) if copies is None else fetch(leg, values, copies))]
                    )
                    for layout, tensor in zip(writes, results, strict=True):
                        values[layout.value] = conform(tensor, layout)
                    for value in dead:
                        values[value] = None
                        if copies:
                            copies.pop(value, None)
                    ran_code |= leg.compiled
                    position += 1
                if copies is not None:
                    for value, home in self._results:
                        values[value] = _on_device(value, home, values, copies)
                return Computed(values, ran_code)
            except Exception as error:
                failure = Failure.of(error)

            failures += 1
            try:
                self._account_for(failure, itinerary, position, values, failures)
                itinerary = self.settle(state, mid_call=True)
            except BaseException:
                if random:
                    random.restore()
                raise
            copies = {}
            # A step that draws may have failed halfway, and a lost device takes its results with it.
            if random or not all(map(_is_readable, values[len(inputs) + len(state) :])):
                if random:
                    random.restore()
                values, position, ran_code = inputs + state + self._blanks, 0, False

    def compute_plainly(self, inputs: list[torch.Tensor], state: list[torch.Tensor]) -> list[Any]:
        """As `compute`, but on eager kernels where the plain model has them, and raising whatever they raise."""
        plan, values = self.router.plan, self._start(inputs, state)
        for step, (carrier, read, writes, dead) in zip(plan.forward_steps, self._steps, strict=False):
            results = Interpreter(plan.graphs[step.graph])([*carrier, *read(values)])
            for layout, tensor in zip(writes, results, strict=True):
                values[layout.value] = conform(tensor, layout)
            for value in dead:
                values[value] = None
        return values

    def _start(self, inputs: list[torch.Tensor], state: list[torch.Tensor]) -> list[Any]:
        if self._updates:
            require_own_memory([target for target, _ in self._updates], inputs + state)
        return [*inputs, *state, *self._blanks]

    def _account_for(
        self, failure: Failure, itinerary: Itinerary, position: int, values: list[Any], failures: int
    ) -> None:
        """Marks the device or the code at fault, so that the next try goes another way."""
        if failures > _TRIES_PER_ROUTE * sum(map(len, self.router.routes)):
            raise InputRefused(failure.text)
        if failure.needs_only_rerouting:
            return
        leg = itinerary.legs[min(position, len(self._steps) - 1)]
        if blame_device(failure, leg, itinerary):
            return
        if position == len(self._steps) or not (leg.compiled or leg.route.away) or self._eager_fails(position, values):
            raise InputRefused(failure.text)
        if leg.compiled and not leg.embedded:
            leg.slot.give_up(f"its code {failure.text}")
        elif leg.embedded and leg.route.device.runs_torch:
            leg.route.rejection = f"its code {failure.text}"
            epoch.advance()
        else:  # perhaps a passing fault, which the probe came too late to see
            leg.route.own_health.fail(failure.text)

    def _eager_fails(self, position: int, values: list[Any]) -> bool:
        plan = self.router.plan
        step = plan.steps[position]
        graph = plan.graphs[step.graph]
        try:
            homes = (torch.device(spec.device) for spec in graph.inputs)
            arguments = [_on_device(value, home, values, {}) for value, home in zip(step.reads, homes, strict=True)]
            Interpreter(graph)([*self._steps[position].carrier, *arguments])
        except Exception:
            return True
        return False

    def finish(self, values: list[Any]) -> list[torch.Tensor]:
        """Writes back what forward changes in place, and returns its tensors."""
        for target, source in self._updates:
            # Batch norm changes its statistics unseen by autograd, which may hold them for an earlier eager call.
            unseen = self.router.plan.has_batch_norm and values[target].ndim == 1
            (values[target].data if unseen else values[target].detach()).copy_(values[source].detach())
        if len(self._fresh) > 1:
            _keep_apart(self._fresh, values)
        return [_view(values[value], *view) if view else values[value] for value, view in self._outputs]


def fetch(leg: Leg, values: list[Any], copies: Copies) -> list[torch.Tensor]:
    route, arguments = leg.route, []
    for position, (value, place) in enumerate(zip(route.step.reads, route.places, strict=True)):
        tensor = values[value]
        if tensor.device != place:
            if position not in route.weights or not (leg.embedded or route.keeps_weights):
                tensor = _on_device(value, place, values, copies)
            elif not leg.embedded:  # an engine only looks at its weights, to see that they have not changed
                tensor = route.weight(position, tensor)
        arguments.append(tensor)
    return arguments


def _on_device(value: int, device: torch.device, values: list[Any], copies: Copies) -> torch.Tensor:
    tensor: torch.Tensor = values[value]
    if tensor.device == device:
        return tensor
    made = copies.setdefault(value, {})
    if device not in made:
        made[device] = transfer(tensor, device)
    return made[device]


def _is_readable(tensor: torch.Tensor | None) -> bool:
    return tensor is None or tensor.is_cpu or not find_device(tensor.device).health.fault


def _keep_apart(results: list[int], values: list[Any]) -> None:
    """A compiler may return one tensor for two equal results, and a change to one would then show in the other."""
    taken = set()
    for value in results:
        if (memory := values[value].untyped_storage()) in taken:
            values[value] = values[value].clone()
        taken.add(memory)


def _view(base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _few(numbers: list[int]) -> Callable[[list[Any]], list[torch.Tensor]]:
    return lambda values: [values[number] for number in numbers]


def require_own_memory(targets: list[int], sources: list[torch.Tensor]) -> None:
    """In eager, a change to one of two overlapping tensors shows in the other at once."""
    if not targets:
        return
    addresses = [tensor.untyped_storage().data_ptr() for tensor in sources]
    if len(set(addresses)) < len(addresses) and any(
        addresses.count(addresses[t]) > 1 and addresses[t] for t in targets
    ):
        raise CaptureError("forward changes a tensor that shares memory with another input or weight")
