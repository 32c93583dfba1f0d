"""Runs a plan."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from torch_modcache.errors import CaptureError
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import TensorSpec, size_carrier
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import Plan, Step, hold
from torch_modcache.runtime.slots import Slot


class StepError(Exception):
    def __init__(self, slot: Slot) -> None:
        self.slot = slot


class _Layout(NamedTuple):
    value: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _SizedStep(NamedTuple):
    slot: Slot
    interpreter: Interpreter | None  # in place of the slot's code
    carrier: list[torch.Tensor]
    read: Callable[[list[Any]], Sequence[torch.Tensor]]
    writes: list[_Layout]
    dead: list[int]


class Program:
    """A plan with a slot for each of its steps. Equal steps share a slot."""

    def __init__(self, plan: Plan, slot_for: Callable[[Plan, Step], Slot]) -> None:
        self.plan = plan
        self.slots = [slot_for(plan, step) for step in plan.steps]
        self.distinct_slots = list(dict.fromkeys(self.slots))
        self.ready = False
        self.source_count = len(plan.inputs) + len(plan.weights) + len(plan.constants)
        kept = {output.value for output in plan.outputs} | {source for _, source in plan.updates}
        last_use = {value: position for position, step in enumerate(plan.steps) for value in step.reads}
        self.dead_after: list[list[int]] = [[] for _ in plan.steps]
        for value, position in last_use.items():
            if value >= self.source_count and value not in kept:
                self.dead_after[position].append(value)

    def poll(self) -> bool:
        """Whether every slot has its code."""
        return all([slot.poll() for slot in self.distinct_slots])  # noqa: C419  (each must be polled)


class SizedProgram:
    """A program for one set of sizes, with all that follows from them worked out."""

    def __init__(self, program: Program, sizes: dict[str, int], interpret: bool = False) -> None:
        self.program = program
        plan = program.plan
        self.numbers = {int(position): evaluate(number, sizes) for position, number in plan.numbers.items()}
        self.unfit: list[Slot] = []  # those whose code assumed other sizes
        self._steps = []
        for step, slot, dead in zip(plan.steps, program.slots, program.dead_after, strict=True):
            graph = plan.graphs[step.graph]
            own = {symbol: sizes[name] for symbol, name in zip(graph.symbols, step.symbols, strict=True)}
            fits = not interpret and hold(slot.conditions, own)
            if not fits and not interpret:
                self.unfit.append(slot)
            self._steps.append(
                _SizedStep(
                    slot,
                    None if fits else Interpreter(graph),
                    [size_carrier(list(own.values()))] if own else [],
                    itemgetter(*step.reads) if len(step.reads) > 1 else _few(step.reads),
                    [_layout(value, spec, own) for value, spec in zip(step.writes, graph.output_specs, strict=True)],
                    dead,
                )
            )
        self._blanks = [None] * sum(len(step.writes) for step in plan.steps)
        self._updates = plan.updates
        self._outputs = [
            (value, view and (_numbers(view[0], sizes), _numbers(view[1], sizes), evaluate(view[2], sizes)))
            for value, view in plan.outputs
        ]

    def compute(self, inputs: list[torch.Tensor], state: list[torch.Tensor]) -> list[Any]:
        """Every value that `finish` needs. Changes no tensor, so a failure leaves nothing to undo."""
        values: list[Any] = inputs + state + self._blanks
        if self._updates:
            _require_own_memory([target for target, _ in self._updates], inputs + state)
        for slot, interpreter, carrier, read, writes, dead in self._steps:
            try:
                function: Any = interpreter or slot.function
                results = function([*carrier, *read(values)])
                for (value, dtype, shape, strides), tensor in zip(writes, results, strict=True):
                    if tensor.stride() != strides or tensor.shape != shape or tensor.dtype is not dtype:
                        tensor = _conform(tensor, dtype, shape, strides)
                    values[value] = tensor
            except Exception as error:
                raise StepError(slot) from error
            for value in dead:
                values[value] = None
        return values

    def finish(self, values: list[Any]) -> list[torch.Tensor]:
        """Writes back what forward changes in place, and returns its tensors."""
        for target, source in self._updates:
            values[target].copy_(values[source])
        return [
            values[value].as_strided(view[0], view[1], values[value].storage_offset() + view[2])
            if view
            else values[value]
            for value, view in self._outputs
        ]


def _few(numbers: list[int]) -> Callable[[list[Any]], list[torch.Tensor]]:
    return lambda values: [values[number] for number in numbers]


def _numbers(expressions: list[Any], sizes: dict[str, int]) -> tuple[int, ...]:
    return tuple([evaluate(expression, sizes) for expression in expressions])


def _layout(value: int, spec: TensorSpec, sizes: dict[str, int]) -> _Layout:
    return _Layout(value, getattr(torch, spec.dtype), _numbers(spec.shape, sizes), _numbers(spec.strides, sizes))


def _conform(
    tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    """Compiled code trusts the layout of its inputs, so what a step returns must be exactly as planned."""
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise ValueError(f"it returned {tensor.dtype}{list(tensor.shape)} in place of {dtype}{list(shape)}")
    if all(size == 1 or old == new for size, old, new in zip(shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(shape, strides)
    return torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device).copy_(tensor)


def _require_own_memory(targets: list[int], sources: list[torch.Tensor]) -> None:
    """In eager, a change to one of two overlapping tensors shows in the other at once."""
    addresses = [tensor.untyped_storage().data_ptr() for tensor in sources]
    if len(set(addresses)) < len(addresses) and any(
        addresses.count(addresses[t]) > 1 and addresses[t] for t in targets
    ):
        raise CaptureError("forward changes a tensor that shares memory with another input or weight")
