"""Torch's recurrent layers, which a graph holds whole, and how one is made of a product and a recurrence."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_modcache.operators.recurrence import RECURRENCE, RECURRENCE_BACKWARD, Cell

aten = torch.ops.aten
_CELLS = {"rnn_tanh": Cell.TANH, "rnn_relu": Cell.RELU, "gru": Cell.GRU, "lstm": Cell.LSTM}
RECURRENT_LAYERS = {
    getattr(getattr(aten, name), overload): cell for name, cell in _CELLS.items() for overload in ("input", "data")
}


class Layers(NamedTuple):
    """The arguments of any of those operators."""

    sequence: Tensor
    batch_sizes: Tensor | None  # of a packed sequence
    states: list[Tensor]
    weights: list[Tensor]
    has_biases: bool
    depth: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool

    @classmethod
    def of(cls, args: Sequence[Any]) -> "Layers":
        is_packed = isinstance(args[3], list | tuple)
        in_order: list[Any] = [*args, False] if is_packed else [args[0], None, *args[1:]]
        sequence, batch_sizes, states, weights, *rest = in_order
        states = [*states] if isinstance(states, list | tuple) else [states]
        return cls(sequence, batch_sizes, states, [*weights], *rest)

    def arguments(self) -> list[Any]:
        shared = [self.states if self.states[1:] else self.states[0], *self[3:-1]]
        if self.batch_sizes is None:
            return [self.sequence, *shared, self.batch_first]
        return [self.sequence, self.batch_sizes, *shared]

    def empty_results(self) -> tuple[Tensor, ...]:
        """Torch's own operator would go through every step to find their shapes."""
        outer, width = self.sequence.shape[:-1], self.directions * self.states[0].shape[2]
        output = self.sequence.new_empty(*(outer[::-1] if self.batch_first else outer), width)
        states = [state.new_empty(state.shape) for state in self.states]
        return output.transpose(0, 1) if self.batch_first else output, *states

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def tensors(self) -> list[Tensor]:
        return [self.sequence, *self.states, *self.weights]

    @property
    def projects(self) -> bool:
        return len(self.weights) // (self.depth * self.directions) % 2 == 1

    @property
    def suit_our_kernel(self) -> bool:
        return not self.projects and all(one.is_cpu and one.dtype is torch.float32 for one in self.tensors)


def as_recurrence(operator: Any, layer: Layers, call: Callable[..., Any]) -> tuple[Tensor, ...]:
    """What the operator gives for one layer with time first. `call` is given the product with the input."""
    rows, share = layer.sequence.flatten(0, -2), len(layer.weights) // layer.directions
    batch_sizes = None if layer.batch_sizes is None else layer.batch_sizes.contiguous()
    outputs, finals = [], []
    for direction in range(layer.directions):
        inward, weight, *biases = layer.weights[direction * share : (direction + 1) * share]
        given = call(aten.addmm.default if biases else aten.mm.default, [*biases[:1], rows, inward.t()], {})
        bias = biases[1] if biases else weight.new_zeros(weight.shape[0])
        initial = torch.stack([state[direction] for state in layer.states])
        tensors = [tensor.contiguous() for tensor in (given, weight, bias, initial)]
        args = [*tensors, batch_sizes, int(RECURRENT_LAYERS[operator]), bool(direction)]
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        output, final = _Recurrence.apply(*args) if trains else RECURRENCE(*args, False)[:2]
        outputs.append(output)
        finals.append(final)
    output = torch.cat(outputs, 1) if layer.bidirectional else outputs[0]
    states = [torch.stack([final[part] for final in finals]) for part in range(len(layer.states))]
    return output.view(*layer.sequence.shape[:-1], output.shape[1]), *states


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *args: Any) -> Any:
        _, weight, _, _, batch_sizes, context.cell, context.reverse = args
        output, final, saved = RECURRENCE(*args, True)
        context.save_for_backward(saved, weight, batch_sizes)
        return output, final

    @staticmethod
    def backward(context: Any, of_output: Tensor, of_final: Tensor) -> Any:
        saved, weight, batch_sizes = context.saved_tensors
        width = weight.shape[1]
        of_products, of_initial, of_new = RECURRENCE_BACKWARD(
            of_output.contiguous(), of_final.contiguous(), saved, weight, batch_sizes, context.cell, context.reverse
        )
        of_given = torch.cat([of_products[:, : 2 * width], of_new], 1) if context.cell == Cell.GRU else of_products
        of_weight = of_products.t() @ saved[:, :width] if context.needs_input_grad[1] else None
        of_bias = of_products.sum(0) if context.needs_input_grad[2] else None
        return of_given, of_weight, of_bias, of_initial, None, None, None
