"""Keeps what a trace would otherwise lose of autograd's state: where gradients stop, and where checkpoints lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from torch_modcache import internals
from torch_modcache.capture.watcher import state
from torch_modcache.errors import CaptureError, NeedsPython
from torch_modcache.plan.operators import named_arguments


class GradientFlow:
    def __init__(self) -> None:
        self._regions: dict[Any, int] = {}
        self._detached: dict[Any, None] = {}  # memory that autograd follows under one name and not under another

    def region(self) -> int:
        hooks = internals.saved_tensor_hooks(False)
        if not hooks:
            return 0
        if getattr(hooks[0], "__module__", "") != torch.utils.checkpoint.__name__:
            raise CaptureError("forward sets hooks on the tensors that autograd saves")
        return self._regions.setdefault(hooks[0], len(self._regions) + 1)

    def blocked(self, operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        """The arguments that have gradients, but get none through this call."""
        enabled, schema = torch.is_grad_enabled(), internals.schema(operator)
        if schema.is_mutable:
            given = named_arguments(operator, args, kwargs)
            written = [given[one.name] for one in schema.arguments if one.alias_info and one.alias_info.is_write]
            for tensor in _tensors_in(written):
                if not enabled if tensor.requires_grad else _memory(tensor) in self._detached:
                    raise NeedsPython("forward changes a tensor that has gradients, out of autograd's sight")
        if enabled and operator is not torch.ops.aten.detach.default:
            return []
        followed = [tensor for tensor in _tensors_in((args, kwargs)) if tensor.requires_grad]
        if operator.is_view:
            self._detached.update(dict.fromkeys(map(_memory, followed)))
        return [] if enabled else followed


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return [item for item in found if isinstance(item, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> Any:
    return internals.StorageWeakRef(tensor.untyped_storage())


@contextmanager
def one_kind_of_checkpoint() -> Iterator[None]:
    """In the tracing thread, a reentrant checkpoint, which hides its gradients in Python, becomes the other kind."""
    kind: Any = torch.utils.checkpoint.CheckpointFunction
    reentrant = kind.apply

    def apply(function: Any, keeps_random_state: bool, *args: Any) -> Any:
        if state.tracing and any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
            return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
        return reentrant(function, keeps_random_state, *args)

    kind.apply = staticmethod(apply)
    try:
        yield
    finally:
        del kind.apply
