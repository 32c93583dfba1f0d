"""Keeps what a trace would otherwise lose of autograd's state: where gradients stop, and where checkpoints lie."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from torch_modcache import internals
from torch_modcache.errors import CaptureError, NeedsPython
from torch_modcache.operators.families import RUNNING_STATISTICS
from torch_modcache.passes.operators import named_arguments
from torch_modcache.process.concurrency import new_lock
from torch_modcache.process.patches import undone_afterwards

_NEVER_FOLLOWED = RUNNING_STATISTICS | {"noise"}  # what batch norm and rrelu write beside their results


class GradientFlow:
    def __init__(self) -> None:
        self._regions: dict[Any, int] = {}
        self._detached: set[Any] = set()  # memory that autograd follows under one name and not under another
        self._written: set[Any] = set()  # memory into which values with gradients were written

    def region(self) -> int:
        hooks = internals.saved_tensor_hooks(False)
        if not hooks:
            return 0
        if getattr(hooks[0], "__module__", "") != torch.utils.checkpoint.__name__:
            raise CaptureError("forward sets hooks on the tensors that autograd saves")
        return self._regions.setdefault(hooks[0], len(self._regions) + 1)

    def blocked(self, operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        """The arguments whose values have gradients, but get none through this call."""
        enabled, tensors = torch.is_grad_enabled(), _tensors_in((args, kwargs))
        followed = [tensor for tensor in tensors if tensor.requires_grad]
        # Detached before a value with gradients was written into the same memory.
        unaware = [one for one in tensors if self._written and not one.requires_grad and _memory(one) in self._written]
        for tensor in _written_by(operator, args, kwargs):
            memory = _memory(tensor)
            if not enabled if tensor.requires_grad else memory in self._detached or memory in self._written:
                raise NeedsPython("forward changes a tensor that has gradients, out of autograd's sight")
            if enabled and followed and (tensor.is_floating_point() or tensor.is_complex()):
                self._written.add(memory)
        if enabled and operator is not torch.ops.aten.detach.default:
            return unaware
        if operator.is_view:
            self._detached.update(map(_memory, followed))
        return unaware if enabled else [*followed, *unaware]


def _written_by(operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    schema = internals.schema(operator)
    if not schema.is_mutable:
        return []
    given = named_arguments(operator, args, kwargs)
    written = [one.name for one in schema.arguments if one.alias_info and one.alias_info.is_write]
    never_followed = _NEVER_FOLLOWED if operator.namespace == "aten" else ()
    return _tensors_in([given[name] for name in written if name not in never_followed])


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return [item for item in found if isinstance(item, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> Any:
    return internals.StorageWeakRef(tensor.untyped_storage())


_Reentrant: Any = torch.utils.checkpoint.CheckpointFunction
_converting_threads: list[int] = []
_converting_lock = new_lock()


@contextmanager
def one_kind_of_checkpoint() -> Iterator[None]:
    """In this thread, a reentrant checkpoint, which hides its gradients in Python, becomes the other kind."""
    with _converting_lock:
        _converting_threads.append(threading.get_ident())
        _Reentrant.apply = classmethod(_apply_checkpoint)
    with undone_afterwards(partial(_stop_converting, threading.get_ident())):
        yield


def _stop_converting(thread: int) -> None:
    with _converting_lock:
        _converting_threads.remove(thread)
        if not _converting_threads:
            del _Reentrant.apply


def _apply_checkpoint(kind: Any, function: Any, keeps_random_state: bool, *args: Any) -> Any:
    has_gradients = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
    if has_gradients and threading.get_ident() in _converting_threads:
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
    return super(_Reentrant, kind).apply(function, keeps_random_state, *args)
