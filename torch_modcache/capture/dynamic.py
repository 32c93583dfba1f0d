"""Decides which sizes of a call become symbols: those that have been seen to vary."""

from collections import Counter
from collections.abc import Sequence

import torch

from torch_modcache.plan.expressions import Expression
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Layouts, symbol_values
from torch_modcache.symbolic.symbols import SMALLEST_DYNAMIC_SIZE

_MANY_TENSORS = 5


def generalize(tensors: Sequence[torch.Tensor], earlier: Sequence[Layouts]) -> tuple[list[TensorSpec], dict[str, int]]:
    """Specs for the inputs, and each symbol's value in this call. Sizes that have always agreed share a symbol."""
    symbols: dict[tuple[int, ...], str] = {}

    def size_or_symbol(now: int, before: list[int]) -> Expression:
        if now < SMALLEST_DYNAMIC_SIZE or all(size == now for size in before):
            return now
        return symbols.setdefault((now, *before), f"s{len(symbols)}")

    specs = []
    for position, tensor in enumerate(tensors):
        spec = TensorSpec.of(tensor)
        history = [layouts[position] for layouts in earlier]
        shape = [size_or_symbol(size, [old[dim] for old, _ in history]) for dim, size in enumerate(spec.shape)]
        strides: list[Expression] = list(spec.strides)
        # A stride that just steps over the dimensions inside it follows their sizes.
        products: dict[int, Expression] = {1: 1}
        for dim in sorted(range(tensor.ndim), key=lambda dim: (spec.strides[dim], spec.shape[dim])):
            stride = spec.strides[dim]
            if stride in products:
                strides[dim] = products[stride]
            elif spec.shape[dim] > 1 and any(isinstance(size, str) for size in shape):
                strides[dim] = size_or_symbol(stride, [old[dim] for _, old in history])
            if stride and spec.shape[dim] > 1:
                products[stride * spec.shape[dim]] = _times(strides[dim], shape[dim])
        specs.append(spec._replace(shape=shape, strides=strides))
    return specs, {name: values[0] for values, name in symbols.items()}


def differing_everywhere(tensors: Sequence[torch.Tensor]) -> Layouts:
    """A made-up call that makes each size a symbol of its own. The trace then fixes or equates those that it must.

    Symbols cost time, so the inputs share their batch size, the many equal tensors of a key/value cache share all their
    sizes, and the channels of an image stay fixed.
    """
    shapes, codes = Counter(tensor.shape for tensor in tensors), dict[object, int]()

    def made_up(position: int, tensor: torch.Tensor, dim: int) -> int:
        if dim == 1 and tensor.ndim >= 4:
            return tensor.shape[dim]
        owner = (
            None if dim == 0 < tensor.stride(0) else tensor.shape if shapes[tensor.shape] >= _MANY_TENSORS else position
        )
        return codes.setdefault((owner, dim), -1 - len(codes))

    return [([made_up(n, one, dim) for dim in range(one.ndim)], one.stride()) for n, one in enumerate(tensors)]


def may_cover(specs: Sequence[TensorSpec], layouts: Layouts) -> bool:
    """Whether a plan for these inputs would serve the call, unless its trace adds conditions."""
    sizes = symbol_values(specs, layouts)
    fits = all(spec.fits(*layout, sizes) for spec, layout in zip(specs, layouts, strict=True))
    return fits and all(size >= SMALLEST_DYNAMIC_SIZE for size in sizes.values())


def foreseen(now: Layouts, after: Layouts) -> list[Layouts]:
    """The next call's sizes, if forward has grown a cache that it was given. A mask of the grown size grows too."""
    pairs = [pair for (old, _), (new, _) in zip(now, after, strict=True) for pair in zip(old, new, strict=True)]
    grown = {new for old, new in pairs if new != old}
    if not grown:
        return []
    return [
        [
            new if new != old else ([size + (size in grown) for size in old[0]], old[1])
            for old, new in zip(now, after, strict=True)
        ]
    ]


def _times(left: Expression, right: Expression) -> Expression:
    return left * right if isinstance(left, int) and isinstance(right, int) else ["*", left, right]
