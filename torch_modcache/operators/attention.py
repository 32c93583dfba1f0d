"""The parts of fused attention that training needs, in operators that every device has.

A fused kernel saves statistics for its own backward kernel. Either direction can move to another device by itself, so
the forward direction makes real statistics there, and the backward direction relies on none.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

Tensor = torch.Tensor


def statistics(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, shape: list[int]
) -> Tensor:
    """The logarithm of each softmax's denominator, in the shape that the kernel gives it. Some kernels pad it."""
    sums = _scores(query, key, mask, is_causal, scale).logsumexp(-1)
    sums = sums.masked_fill(sums == -torch.inf, 0)  # as the kernels have it for a row that is all masked
    return torch.nn.functional.pad(sums, (0, shape[2] - sums.shape[2])).reshape(shape)


def gradients(
    tangent: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """Those of the query, the key, the value and the mask."""
    scores = _scores(query, key, mask, is_causal, scale)
    shares = scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)
    tangent = tangent.to(scores.dtype)
    of_shares = tangent @ _for_each_head(value, query).to(scores.dtype).mT
    of_scores = shares * (of_shares - (of_shares * shares).sum(-1, keepdim=True))
    of_products = of_scores * _scale(query, scale)
    of_query = of_products @ _for_each_head(key, query).to(scores.dtype)
    of_key = _summed_over_groups(of_products.mT @ query.to(scores.dtype), key)
    of_value = _summed_over_groups(shares.mT @ tangent, value)
    of_mask = of_scores if mask is None else of_scores.sum_to_size(mask.shape).to(mask.dtype)
    return of_query.to(query.dtype), of_key.to(key.dtype), of_value.to(value.dtype), of_mask


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    dtype = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(dtype) @ _for_each_head(key, query).to(dtype).mT * _scale(query, scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -torch.inf)
    return scores if mask is None else scores + mask


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """A group of query heads may share one head of keys and values."""
    return shared[:, :, None].expand(-1, -1, query.shape[1] // shared.shape[1], -1, -1).flatten(1, 2)


def _summed_over_groups(gradient: Tensor, shared: Tensor) -> Tensor:
    return gradient.unflatten(1, (shared.shape[1], -1)).sum(2)


# Only graphs that have been rewritten for another device name these. No plan stores them.
STATISTICS, GRADIENTS = "portable.attention_statistics.default", "portable.attention_gradients.default"
PORTABLE_OPERATORS: dict[str, Callable[..., Any]] = {STATISTICS: statistics, GRADIENTS: gradients}
