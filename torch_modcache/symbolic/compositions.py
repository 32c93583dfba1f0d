"""For tracing, torch replaces some operators with Python versions. Where those differ from eager, this steps in."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.process.patches import REMOVED, entries_replaced, undone_afterwards
from torch_modcache.symbolic.shapes import shapes_as_in_eager

aten = torch.ops.aten
_KEYS = (torch.DispatchKey.CompositeImplicitAutograd, torch.DispatchKey.Autograd)
_RESIZING = [
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
]


@contextmanager
def python_versions_replaced(versions: Mapping[Any, Any]) -> Iterator[None]:
    """By operator. REMOVED leaves it whole. The caller must hold the tracing lock."""

    def forget_choices() -> None:
        for operator in versions:
            internals.dispatch_cache(operator).clear()

    with ExitStack() as stack:
        stack.enter_context(undone_afterwards(forget_choices))
        for operator, version in versions.items():
            keys = [key for key in _KEYS if key in operator.py_kernels]
            stack.enter_context(entries_replaced(operator.py_kernels, dict.fromkeys(keys, version)))
        forget_choices()
        yield


@contextmanager
def composed_as_in_eager() -> Iterator[None]:
    dropout = aten.dropout.default.py_kernels[_KEYS[0]]
    versions: dict[Any, Any] = {aten.dropout.default: partial(_dropout, dropout)}
    # The kernels have special cases, such as an output of the input's size, which the Python versions lack.
    for packet in (getattr(aten, name) for name in _RESIZING):
        versions |= {packet.default: REMOVED, packet.vec: partial(_resize, packet.default)}
    # The Python versions of these give NaN a gradient of another kind.
    versions |= dict.fromkeys((aten.hardshrink.default, aten.softshrink.default), REMOVED)
    # And those of these give a gradient to a score that is exactly at the margin.
    versions |= dict.fromkeys((aten.multi_margin_loss.default, aten.multilabel_margin_loss_forward.default), REMOVED)
    with python_versions_replaced(versions), shapes_as_in_eager():
        yield


def _dropout(otherwise: Callable[..., Any], x: torch.Tensor, p: float, train: bool) -> Any:
    """Eager returns the input itself where there is nothing to drop."""
    return otherwise(x, p, train) if train and p != 0 and x.numel() != 0 else x


def _resize(kernel: Any, image: torch.Tensor, sizes: Any, *rest: Any) -> Any:
    *settings, factors = rest
    if sizes is None:
        sizes = [_scaled(size, factor) for size, factor in zip(image.shape[2:], factors, strict=True)]
    return kernel(image, sizes, *settings, *(factors or ()))


def _scaled(size: Any, factor: float) -> Any:
    return size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)
