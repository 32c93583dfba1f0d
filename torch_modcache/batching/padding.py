"""Joins calls into one batch, with padding after their tokens where the lengths differ, and parts the results."""

from collections.abc import Sequence

import numpy
import torch

from torch_modcache import huggingface
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.plan.expressions import symbols_in


def input_names(plan: PackedPlan) -> dict[int, str]:
    """By their positions."""
    return {leaf["tensor"]: name for name, leaf in plan.argument_leaves() if "tensor" in leaf}


def mask_position(plan: PackedPlan) -> int | None:
    """Among the plan's inputs, if those are all rows of tokens."""
    masks = [position for position, name in input_names(plan).items() if name == huggingface.MASK]
    are_tokens = all(len(spec.shape) == 2 and "float" not in spec.dtype for spec in plan.router.plan.inputs)
    return masks[0] if len(masks) == 1 and are_tokens else None


def lengthwise_dimensions(plan: PackedPlan) -> list[list[int]] | None:
    """Those of each output. None: the length is fixed, or some size is computed from it."""
    lengths = [spec.shape[1] for spec in plan.router.plan.inputs]
    shapes = [spec.shape for spec in plan.output_specs]
    varying = (size for shape in shapes for size in shape[1:] if symbols_in(size))
    if not all(isinstance(length, str) for length in lengths) or not all(size in lengths for size in varying):
        return None
    return [[dim for dim, size in enumerate(shape) if dim and size in lengths] for shape in shapes]


def joined(calls: Sequence[list[torch.Tensor]], length: int | None) -> list[torch.Tensor]:
    """Each call is a list of inputs. Zeros fill its rows up to the `length`, if there is one."""
    if length is None:
        return [torch.cat(tensors) for tensors in zip(*calls, strict=True)]
    batches = []
    for tensors in zip(*calls, strict=True):
        arrays = [tensor.numpy(force=True) for tensor in tensors]  # many small copies take far longer in torch
        batch, start = numpy.zeros((sum(map(len, arrays)), length), arrays[0].dtype), 0
        for array in arrays:
            batch[start : start + len(array), : array.shape[1]] = array
            start += len(array)
        batches.append(torch.from_numpy(batch))
    return batches


def share_of(output: torch.Tensor, rows: slice, dims: Sequence[int], length: int) -> torch.Tensor:
    """A copy, so that one caller's answer neither holds nor leads to those of the others."""
    share = output[rows]
    for dim in dims:
        share = share.narrow(dim, 0, length)
    return share.clone(memory_format=torch.contiguous_format)
