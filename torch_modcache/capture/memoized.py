"""Lets a trace see through `functools.lru_cache`, which takes no symbolic size and hides how a tensor was made."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx

from torch_modcache.guards.guards import Guards
from torch_modcache.guards.watcher import state
from torch_modcache.patches import attribute_replaced, entries_replaced
from torch_modcache.plan.expressions import SYMBOLIC

_Memoized = type(functools.cache(len))


@contextmanager
def memoized_tensors_recomputed(guards: Guards) -> Iterator[None]:
    """For the functions that the guards have met in closures and among globals. The caller holds the tracing lock."""
    with ExitStack() as stack:
        for cell in guards.cells:
            if type(cell.contents) is _Memoized:
                stack.enter_context(attribute_replaced(cell.cell, "cell_contents", _stand_in(cell.contents)))
        for watched in (watched for watched in guards.dicts if "__builtins__" in watched.live):
            if found := {name: _stand_in(one) for name, one in watched.items.items() if type(one) is _Memoized}:
                stack.enter_context(entries_replaced(watched.live, found))
        yield


def _stand_in(memoized: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (state.tracing and _holds((args, kwargs), (torch.Tensor, *SYMBOLIC))):
            result = memoized(*args, **kwargs)
            if not (state.tracing and _holds(result, torch.Tensor)):
                return result
        return memoized.__wrapped__(*args, **kwargs)

    vars(call).update(cache_clear=memoized.cache_clear, cache_info=memoized.cache_info, **vars(memoized))
    return call


def _holds(value: Any, kinds: Any) -> bool:
    leaves: list[Any] = []
    fx.node.map_aggregate(value, leaves.append)
    return any(isinstance(leaf, kinds) for leaf in leaves)
