"""For each of torch's operators that keeps the rows of a batch apart: where in its result they lie."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_modcache.operators.families import ATTENTIONS, BATCH_NORMS, SOFTMAXES

ROWS = 1009  # the batch size for which shapes are worked out. It is prime, so it shows in a merged dimension.


class Mixes(Exception):
    """An operator may let one row depend on the others, or on how many there are."""


class Rows(NamedTuple):
    """The place `n` along `dim` is what row `n // inner % ROWS` would have had if it had been alone."""

    dim: int
    inner: int = 1
    are_numbers: bool = False  # it holds the rows' own numbers, which may serve only to pick those rows


class Operand(NamedTuple):
    shape: tuple[int, ...]
    rows: Rows | None  # None: it is the same in any batch


class Step(NamedTuple):
    """One call of an operator."""

    arguments: dict[str, Any]  # by name, with an Operand for each tensor
    operands: list[Operand]
    shape: tuple[int, ...]  # of its first result
    takes_the_batch_size: bool

    @property
    def first(self) -> Operand:
        return self.operands[0]

    @property
    def only_the_firsts_rows(self) -> Rows:
        _require(not any(operand.rows for operand in self.operands[1:]))
        return _agreed([self.first.rows])


def _require(holds: Any) -> None:
    if not holds:
        raise Mixes


def _agreed(candidates: list[Rows | None]) -> Rows:
    found = {rows for rows in candidates if rows}
    _require(len(found) == 1)
    return found.pop()


def _broadcast(operand: Operand, rank: int) -> Rows | None:
    return operand.rows and operand.rows._replace(dim=operand.rows.dim + rank - len(operand.shape))


def pointwise(step: Step) -> Rows:
    return _agreed([_broadcast(operand, len(step.shape)) for operand in step.operands])


def _filled(step: Step) -> Rows | None:
    """With one value, so every row is alike."""
    places = [dim for dim, size in enumerate(step.shape) if size and size % ROWS == 0]
    _require(len(places) < 2)
    return Rows(places[0], step.shape[places[0]] // ROWS) if places else None


def _counted(step: Step) -> Rows:
    _require(step.shape == (ROWS,) == (step.arguments["end"],) and not step.arguments.get("start"))
    return Rows(0, are_numbers=True)


def _expanded(step: Step) -> Rows | None:
    return _broadcast(step.first, len(step.shape)) or _filled(step)


def _reshaped(step: Step) -> Rows:
    rows = _agreed([step.first.rows])
    stride = rows.inner * math.prod(step.first.shape[rows.dim + 1 :])
    for dim, size in enumerate(step.shape):
        inner, rest = divmod(stride, math.prod(step.shape[dim + 1 :]) or 1)
        if inner and not rest and size % (inner * ROWS) == 0:
            return rows._replace(dim=dim, inner=inner)
    raise Mixes


def _permuted(step: Step) -> Rows:
    rank, given, rows = len(step.shape), step.arguments, step.only_the_firsts_rows
    order = [dim % rank for dim in given.get("dims") or range(rank)]
    if "dims" not in given:
        one, other = given.get("dim0", 0) % rank, given.get("dim1", -1) % rank
        order[one], order[other] = other, one
    return rows._replace(dim=order.index(rows.dim))


def _along_other_dimensions(step: Step) -> Rows:
    given: Any = step.arguments.get("dim", step.arguments.get("dims"))
    _require(given not in (None, []))
    tracked = [operand for operand in step.operands if operand.rows]
    rows, rank = _agreed([operand.rows for operand in tracked]), len(tracked[0].shape)
    dims = [dim % rank for dim in (given if isinstance(given, list) else [given])]
    _require(rows.dim not in dims and all(len(operand.shape) == rank for operand in tracked))
    return rows._replace(dim=rows.dim - sum(dim < rows.dim for dim in dims)) if len(step.shape) < rank else rows


def _sliced(step: Step) -> Rows:
    rows = step.only_the_firsts_rows
    if rows.dim != step.arguments["dim"] % len(step.shape):
        _require(not step.takes_the_batch_size)
        return _along_other_dimensions(step)
    _require(step.shape == step.first.shape and not step.arguments["start"])
    return rows


def _gathered(step: Step) -> Rows:
    """Each row reads its own place in the source, which must then be its own too."""
    _require(all(operand.rows for operand in step.operands))
    return _along_other_dimensions(step)


def _stacked(step: Step) -> Rows:
    rows = _agreed([operand.rows for operand in step.operands])
    return rows._replace(dim=rows.dim + (step.arguments["dim"] % len(step.shape) <= rows.dim))


def _selected(step: Step) -> Rows:
    if picked := step.arguments["index"].rows:
        _require(not step.first.rows)
        return picked._replace(dim=step.arguments["dim"] % len(step.shape))
    return _along_other_dimensions(step)


def _looked_up(step: Step) -> Rows:
    _require(not step.arguments["weight"].rows)
    return _agreed([step.arguments["indices"].rows])


def _indexed(step: Step) -> Rows:
    indices = {dim: index for dim, index in enumerate(step.arguments["indices"]) if index}
    rank, own = max(len(index.shape) for index in indices.values()), step.first.rows
    start = min(indices) if len(indices) == max(indices) - min(indices) + 1 else 0
    picked = {dim: _broadcast(index, rank) for dim, index in indices.items()}
    if own and own.dim not in indices:
        _require(not any(picked.values()) and own.dim < start)
        return own
    if own:
        numbers = picked[own.dim]
        _require(numbers and numbers.are_numbers and step.first.shape[own.dim] == ROWS and not own.are_numbers)
        picked[own.dim] = numbers and numbers._replace(are_numbers=False)
    rows = _agreed(list(picked.values()))
    _require(not rows.are_numbers)
    return rows._replace(dim=rows.dim + start)


def _multiplied(step: Step) -> Rows:
    *added, left, right = step.operands
    rank = len(step.shape)
    _require(len(left.shape) == len(right.shape) == rank)
    _require(not (left.rows and left.rows.dim == rank - 1) and not (right.rows and right.rows.dim == rank - 2))
    return _agreed([left.rows, right.rows, *(_broadcast(one, rank) for one in added)])


def _attended(step: Step) -> Rows:
    rows = pointwise(step)
    _require(rows.dim < len(step.shape) - 3)
    return rows


def _within_the_last(count: int | Callable[[Step], int]) -> Callable[[Step], Rows]:
    """For an operator that works on that many trailing dimensions of its first operand."""

    def rule(step: Step) -> Rows:
        rows = step.only_the_firsts_rows
        _require(rows.dim < len(step.first.shape) - (count if isinstance(count, int) else count(step)))
        return rows

    return rule


_on_each_sample = _within_the_last(lambda step: len(step.first.shape) - 1)


def _with_running_statistics(step: Step) -> Rows:
    _require(step.arguments.get("running_mean") and not step.arguments.get("training"))
    return _on_each_sample(step)


def _each(names: str | frozenset[str], rule: Callable[[Step], Rows | None]) -> dict[str, Any]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


# The first use no values of their operands, and the second only move them. Both may be given the batch size.
FILLING = _each("full ones zeros new_full new_ones new_zeros full_like ones_like zeros_like", _filled)
ON_NUMBERS_OF_ROWS = {
    **_each("reshape view _unsafe_view squeeze unsqueeze flatten unflatten alias detach", _reshaped),
    **_each("expand repeat", _expanded),
    **_each("permute transpose t", _permuted),
    "slice": _sliced,
    "index": _indexed,
    "arange": _counted,
}
RULES: dict[str, Callable[[Step], Rows | None]] = {
    **FILLING,
    **ON_NUMBERS_OF_ROWS,
    **_each("to _to_copy copy clone contiguous where masked_fill hardswish hardsigmoid hardtanh softplus", pointwise),
    **_each("leaky_relu elu mish gelu silu floor_divide rsub __and__ __or__", pointwise),
    **_each(SOFTMAXES, _along_other_dimensions),
    **_each("sum mean prod amax amin max min argmax argmin any all var std var_mean", _along_other_dimensions),
    **_each("linalg_vector_norm logsumexp cumsum cumprod sort topk flip roll glu", _along_other_dimensions),
    **_each("select narrow split split_with_sizes chunk unbind cat", _along_other_dimensions),
    "gather": _gathered,
    "stack": _stacked,
    "index_select": _selected,
    "embedding": _looked_up,
    **_each("mm addmm bmm baddbmm", _multiplied),
    **_each(ATTENTIONS, _attended),
    **_each(BATCH_NORMS, _with_running_statistics),
    **_each("convolution native_group_norm group_norm im2col", _on_each_sample),
    "linear": _within_the_last(1),
    **_each("tril triu avg_pool2d max_pool2d max_pool2d_with_indices _adaptive_avg_pool2d", _within_the_last(2)),
    **_each("adaptive_max_pool2d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d", _within_the_last(2)),
    **_each(
        "layer_norm native_layer_norm rms_norm _fused_rms_norm",
        _within_the_last(lambda step: len(step.arguments["normalized_shape"])),
    ),
    "constant_pad_nd": _within_the_last(lambda step: len(step.arguments["pad"]) // 2),
}


def is_pointwise(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags
