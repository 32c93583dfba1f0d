"""Takes dropout apart into a draw that depends on no data, and a product.

A draw must follow the seed, so it runs apart from compiled code. Left whole, each dropout would cut its block in two.
"""

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.plan.expressions import example
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten


def has_a_fused_kernel(x: torch.Tensor) -> bool:
    return x.is_cuda


def can_draw_ahead(source: fx.Node, p: float, train: bool | None) -> bool:
    x = source.meta[VALUE]
    if not (train and 0 < p < 1 and x.is_contiguous()) or x.is_complex() or source.target is aten.empty_strided.default:
        return False
    # The fused kernel's draws follow the alignment of its input, which is known only for a fresh tensor.
    return (
        (source.op != "placeholder" and example(x.storage_offset()) == 0) if has_a_fused_kernel(x) else bool(x.is_cpu)
    )


def with_mask_drawn_ahead(x: torch.Tensor, p: float) -> tuple[torch.Tensor, torch.Tensor]:
    """It draws just as eager does on that device, so a seed gives the same mask."""
    if has_a_fused_kernel(x):
        _, mask = aten.native_dropout.default(torch.empty_like(x), p, True)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * mask * (1 / (1 - p))).to(x.dtype), mask
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)  # the CPU draws the same for any dtype
    with internals.no_modes():
        factor = (torch.ones((), dtype=x.dtype, device="cpu") / (1 - p)).item()  # rounded as in eager
    return aten.native_dropout_backward.default(x, mask, factor), mask  # whose gradient keeps only the mask
