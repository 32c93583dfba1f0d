"""What torch's fused attention and encoder layer compute, in ordinary operators.

They differ from the modules' Python path: a mask only hides, whatever its values, and a row that is all hidden is NaN.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_modcache.plan.expressions import example

PADDING_MASK = 1  # torch's number for a mask of [batch, keys]


def self_attention(
    x: Tensor,
    heads: int,
    weights: list[Tensor],
    mask: Tensor | None,
    mask_type: int | None,
    needs_shares: bool = False,
) -> tuple[Tensor, Any]:
    """Also returns each head's shares of attention, if they are needed."""
    packed = functional.linear(x, *weights[:2]).unflatten(2, (3, heads, x.shape[2] // heads))
    query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
    visible = None if mask is None else _unexpanded(mask[:, None, None] if mask_type == PADDING_MASK else mask) == 0
    if needs_shares:
        scores = (query * query.shape[3] ** -0.5) @ key.mT
        shares = (scores if visible is None else scores.masked_fill(~visible, -torch.inf)).softmax(3)
        mixed = shares @ value
    else:
        shares, mixed = None, functional.scaled_dot_product_attention(query, key, value, visible)
        mixed = mixed if visible is None else torch.where(visible.any(3, keepdim=True), mixed, torch.nan)
    return functional.linear(mixed.transpose(1, 2).flatten(2), *weights[2:]), shares


def multi_head_attention(x: Tensor, _key: Tensor, _value: Tensor, _width: int, heads: int, *rest: Any) -> Any:
    *weights, mask, needs_shares, averages, mask_type = rest
    result, shares = self_attention(x, heads, weights, mask, mask_type, needs_shares)
    return result, shares.mean(1) if needs_shares and averages else shares


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attention, (uses_gelu, norm_first, epsilon), (mask, mask_type) = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, up, down = (rest[start : start + 2] for start in range(7, 15, 2))

    def attend(x: Tensor) -> Tensor:
        return self_attention(x, heads, list(attention), mask, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return functional.linear((functional.gelu if uses_gelu else torch.relu)(functional.linear(x, *up)), *down)

    for block, (gain, shift) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = block(functional.layer_norm(x, [width], gain, shift, epsilon)) + x
        else:
            x = functional.layer_norm(block(x) + x, [width], gain, shift, epsilon)
    return x


def _unexpanded(mask: Tensor) -> Tensor:
    """The module repeats a mask for each sequence and head."""
    for dim in (0, 1):
        if example(mask.stride(dim)) == 0:
            mask = mask.narrow(dim, 0, 1)
    return mask
