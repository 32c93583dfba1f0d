"""Shape functions for operators where torch's own refuse what the kernel takes, or fix a size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.process.patches import entries_replaced

aten = torch.ops.aten
_ROW_ALIGNMENT = 16  # bytes
_KEEPS_CHANNELS_LAST = {
    getattr(aten, f"{name}_backward").default: name in ("upsample_bilinear2d", "upsample_trilinear3d")
    for name in (
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
        *("upsample_nearest1d", "upsample_nearest3d", "_upsample_nearest_exact1d", "_upsample_nearest_exact3d"),
    )
}


def _grouped_product(
    mode: Any, _: Any, left: Any, right: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Torch's takes only bfloat16. The eager call has shown that the kernel takes these operands."""
    outer = [] if left.ndim != right.ndim else [(offs if left.ndim == 2 else left).shape[0]]
    rows, columns, dtype = left.shape[-2], right.shape[-1], out_dtype or left.dtype
    unit = 1 if torch.version.hip else _ROW_ALIGNMENT // dtype.itemsize
    padded = (columns + unit - 1) // unit * unit
    strides = [*(rows * padded for _ in outer), padded, 1]
    with mode:
        return torch.empty_strided([*outer, rows, columns], strides, dtype=dtype, device=left.device)


def _gradient_of_resizing(
    mode: Any, operator: Any, gradient: Any, _: Any, input_size: Any, *rest: Any, **more: Any
) -> Any:
    """Torch's take only fixed sizes."""
    layout = internals.suggest_memory_format(gradient) if _KEEPS_CHANNELS_LAST[operator] else torch.contiguous_format
    with mode:
        return torch.empty(input_size, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


@contextmanager
def shapes_as_in_eager() -> Iterator[None]:
    """The caller must hold the tracing lock."""
    functions = {
        internals.grouped_product: _grouped_product,
        **dict.fromkeys(_KEEPS_CHANNELS_LAST, _gradient_of_resizing),
    }
    with entries_replaced(internals.shape_functions, functions):
        yield
