"""A packed sequence has its batch size only as the first of its `batch_sizes`, but a plan needs it as a size."""

from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_modcache.errors import CaptureError
from torch_modcache.guards.structure import MAPPING, OBJECT, SEQUENCE, TENSOR, Outline
from torch_modcache.plan.graph import size_carrier


def batch_carrier(batch_sizes: torch.Tensor) -> torch.Tensor:
    is_list = batch_sizes.is_cpu and batch_sizes.dtype is torch.int64 and batch_sizes.ndim == 1 and len(batch_sizes)
    if not is_list or (batch := int(batch_sizes[0])) < 1:
        raise CaptureError("a packed sequence has no batch size")
    return size_carrier([batch])


def positions_of_batch_sizes(outline: Outline) -> Iterator[int]:
    """Among the tensors."""
    if outline[0] == SEQUENCE and outline[1] is PackedSequence and outline[2][1][0] == TENSOR:
        yield outline[2][1][1]
    elif outline[0] == SEQUENCE:
        for part in outline[2]:
            yield from positions_of_batch_sizes(part)
    elif outline[0] in (MAPPING, OBJECT):
        for _, part in (*outline[2], *outline[3]):
            yield from positions_of_batch_sizes(part)
