"""Gives generated inputs batch sizes that fit their packed sequences, which random numbers never do."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_modcache.operators.recurrence import RECURRENCE
from torch_modcache.operators.recurrent_layers import RECURRENT_LAYERS, Layers
from torch_modcache.passes.operands import OperandChecks
from torch_modcache.plan.graph import find_operator
from torch_modcache.plan.interpreter import Interpreter


def with_fitting_batch_sizes(
    interpreter: Interpreter, inputs: list[torch.Tensor], sizes: Mapping[str, int]
) -> list[torch.Tensor]:
    """Only a run shows the shapes that they must fit. Raises ValueError if none can."""
    operators = {find_operator(node.operator) for node in interpreter.graph.nodes}
    if operators.isdisjoint([RECURRENCE, *RECURRENT_LAYERS]) or not any(one.dtype is torch.int64 for one in inputs):
        return inputs
    fitted: dict[int, torch.Tensor] = {}

    def call(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        given = None
        if operator is RECURRENCE:
            sequence, _, _, state, given, *_ = args
        elif operator in RECURRENT_LAYERS:
            sequence, given, (state, *_), *_ = Layers.of(args)
        if given is not None:
            fitted[id(given)] = _falling(len(given), state.shape[1], len(sequence))
        return operator(*[fitted.get(id(arg), arg) for arg in args], **kwargs)

    interpreter.run(inputs, sizes, OperandChecks(call, only_on_cpu=False).call)
    return [fitted.get(id(one), one) for one in inputs]


def _falling(steps: int, batch: int, rows: int) -> torch.Tensor:
    if not batch + steps - 1 <= rows <= batch * steps:
        raise ValueError("no packed sequence has these sizes")
    beyond_one = rows - steps - (batch - 1) * torch.arange(steps, device="cpu")
    return 1 + beyond_one.clamp(0, batch - 1)
