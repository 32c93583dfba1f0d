"""The part of a recurrent layer that goes step by step, as one operator for each direction of autograd.

Torch has no operator for this gradient, and unrolling would fix the length. These are the plain versions, which the
interpreter and Inductor's code call. Programs have native/src/steps/recurrence.cpp, which is checked against them.

A sequence is a matrix with the rows of one step after those of the step before. `batch_sizes` has the number of rows in
each step, if that varies. A state is [parts, batch, width], where an LSTM has two parts and the others one.
"""

import enum
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


class Cell(enum.IntEnum):
    TANH = 0
    RELU = 1
    GRU = 2
    LSTM = 3


# A row saves the state that it started from, and then what its cell's gradient needs. In units of the width.
_SAVED_PARTS = {Cell.TANH: 2, Cell.RELU: 2, Cell.GRU: 5, Cell.LSTM: 6}
Results = tuple[Tensor, Tensor, Tensor]


def _steps(rows: int, batch: int, batch_sizes: Tensor | None, reverse: bool) -> list[tuple[slice, int]]:
    counts = [batch] * (rows // max(batch, 1)) if batch_sizes is None else batch_sizes.tolist()
    in_order = counts == sorted(counts, reverse=True)
    if sum(counts) != rows or (counts and not (in_order and counts[0] == batch and counts[-1] > 0)):
        raise ValueError("the batch sizes do not fit the sequence")
    steps = [(slice(end - count, end), count) for end, count in zip(accumulate(counts), counts, strict=True)]
    return steps[::-1] if reverse else steps


def _advance(cell: int, given: Tensor, recurrent: Tensor, state: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The next state, and what the gradient needs."""
    if cell == Cell.GRU:
        (given_reset, given_update, given_new), (reset, update, hidden_new) = given.chunk(3, 1), recurrent.chunk(3, 1)
        reset, update = (given_reset + reset).sigmoid(), (given_update + update).sigmoid()
        new = (given_new + reset * hidden_new).tanh()
        return [(state[0] - new) * update + new], [reset, update, new, hidden_new]
    if cell == Cell.LSTM:
        admit, keep, new, show = (given + recurrent).chunk(4, 1)
        admit, keep, new, show = admit.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
        memory = keep * state[1] + admit * new
        return [show * memory.tanh(), memory], [admit, keep, new, show]
    hidden = (given + recurrent).tanh() if cell == Cell.TANH else (given + recurrent).relu()
    return [hidden], [hidden]


def _retreat(
    cell: int, of_state: Tensor, saved: tuple[Tensor, ...]
) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
    """Gradients: of the recurrent product, of the earlier state apart from that, and of a GRU's third given part."""
    of_hidden, nothing = of_state[0], torch.zeros_like(of_state[0])
    if cell == Cell.GRU:
        before, reset, update, new, hidden_new = saved
        of_new = of_hidden * (1 - update) * (1 - new * new)
        of_reset = of_new * hidden_new * (1 - reset) * reset
        of_update = of_hidden * (before - new) * (1 - update) * update
        return [of_reset, of_update, of_new * reset], [of_hidden * update], of_new
    if cell == Cell.LSTM:
        _, before, admit, keep, new, show = saved
        shown = (keep * before + admit * new).tanh()
        of_memory = of_state[1] + of_hidden * show * (1 - shown * shown)
        of_gates = [
            of_memory * new * (1 - admit) * admit,
            of_memory * before * (1 - keep) * keep,
            of_memory * admit * (1 - new * new),
            of_hidden * shown * (1 - show) * show,
        ]
        return of_gates, [nothing, of_memory * keep], None
    hidden = saved[1]
    of_sum = of_hidden * (1 - hidden * hidden) if cell == Cell.TANH else torch.where(hidden <= 0, 0, of_hidden)
    return [of_sum], [nothing], None


def _forward_results(
    given: Tensor, weight: Tensor, bias: Tensor, state: Tensor, _: Tensor | None, cell: int, reverse: bool, saves: bool
) -> Results:
    rows, width = given.shape[0], state.shape[2]
    saved = given.new_empty((rows, _SAVED_PARTS[Cell(cell)] * width) if saves else (0,))
    return given.new_empty(rows, width), given.new_empty(state.shape), saved


def _forward(
    given: Tensor,
    weight: Tensor,
    bias: Tensor,
    initial: Tensor,
    batch_sizes: Tensor | None,
    cell: int,
    reverse: bool,
    saves: bool,
) -> Results:
    """`given` is the input's share of each gate. Returns the output, the final state, and what was saved."""
    output, state, saved = _forward_results(given, weight, bias, initial, batch_sizes, cell, reverse, saves)
    state.copy_(initial)
    for rows, count in _steps(len(given), state.shape[1], batch_sizes, reverse):
        before = state[:, :count]
        after, needed = _advance(cell, given[rows], torch.addmm(bias, before[0], weight.t()), before)
        if saves:
            saved[rows] = torch.cat([*before, *needed], 1)
        output[rows], state[:, :count] = after[0], torch.stack(after)
    return output, state, saved


def _backward_results(
    of_output: Tensor, of_state: Tensor, saved: Tensor, weight: Tensor, _: Tensor | None, cell: int, reverse: bool
) -> Results:
    of_new = saved.new_empty(of_output.shape if cell == Cell.GRU else (0,))
    return saved.new_empty(saved.shape[0], weight.shape[0]), saved.new_empty(of_state.shape), of_new


def _backward(
    of_output: Tensor,
    of_final: Tensor,
    saved: Tensor,
    weight: Tensor,
    batch_sizes: Tensor | None,
    cell: int,
    reverse: bool,
) -> Results:
    """The gradients of the recurrent products, of the initial state, and of a GRU's third given part."""
    of_products, of_state, of_new = _backward_results(of_output, of_final, saved, weight, batch_sizes, cell, reverse)
    of_state.copy_(of_final)
    for rows, count in _steps(len(saved), of_state.shape[1], batch_sizes, not reverse):
        of_state[0, :count] += of_output[rows]
        of_gates, of_before, of_part = _retreat(cell, of_state[:, :count], saved[rows].split(weight.shape[1], 1))
        of_products[rows], of_state[:, :count] = torch.cat(of_gates, 1), torch.stack(of_before)
        of_state[0, :count] += of_products[rows] @ weight
        if of_part is not None:
            of_new[rows] = of_part
    return of_products, of_state, of_new


def _defined(name: str, parameters: str, kernel: Callable[..., Results], results: Callable[..., Results]) -> Any:
    if not hasattr(torch.ops.modcache, name):  # a notebook may import the package afresh
        torch.library.define(f"modcache::{name}", f"({parameters}) -> (Tensor, Tensor, Tensor)")
        torch.library.impl(f"modcache::{name}", "CompositeExplicitAutograd", kernel)
        torch.library.impl(f"modcache::{name}", "Meta", results)
    return getattr(torch.ops.modcache, name).default


_STEPS = "Tensor? batch_sizes, int cell, bool reverse"
RECURRENCE = _defined(
    "modcache_recurrence",
    f"Tensor given, Tensor weight, Tensor bias, Tensor initial, {_STEPS}, bool saves",
    _forward,
    _forward_results,
)
RECURRENCE_BACKWARD = _defined(
    "modcache_recurrence_backward",
    f"Tensor of_output, Tensor of_final, Tensor saved, Tensor weight, {_STEPS}",
    _backward,
    _backward_results,
)
# Only the graphs of training name these.
OWN_OPERATORS = {str(operator): operator for operator in (RECURRENCE, RECURRENCE_BACKWARD)}
