"""Lets a trace see through `functools.lru_cache`, which takes no symbolic size and hides how a tensor was made."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx

from torch_modcache.errors import CaptureError
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.memoized import Memoized, name_of_call
from torch_modcache.guards.structure import PLAIN
from torch_modcache.guards.watcher import state
from torch_modcache.plan.expressions import SYMBOLIC
from torch_modcache.process.patches import attribute_replaced, entries_replaced


@contextmanager
def memoized_tensors_recomputed(guards: Guards) -> Iterator[None]:
    """For the functions that the guards have met in closures and among globals. The caller holds the tracing lock."""
    with ExitStack() as stack:
        for cell in guards.cells:
            if type(cell.contents) is Memoized:
                stack.enter_context(attribute_replaced(cell.cell, "cell_contents", _stand_in(cell.contents)))
        for watched in (watched for watched in guards.dicts if "__builtins__" in watched.live):
            if found := {name: _stand_in(one) for name, one in watched.items.items() if type(one) is Memoized}:
                stack.enter_context(entries_replaced(watched.live, found))
        yield


def _stand_in(memoized: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (watcher := state.tracing):
            return memoized(*args, **kwargs)
        if not _holds((args, kwargs), (torch.Tensor, *SYMBOLIC)):
            misses = memoized.cache_info().misses
            result = memoized(*args, **kwargs)
            if not _holds(result, torch.Tensor):
                if memoized.cache_info().misses == misses:
                    watcher.memoized.add(name_of_call(memoized, args, kwargs))
                return result
        result = memoized.__wrapped__(*args, **kwargs)
        if _holds((args, kwargs), SYMBOLIC) and not _is_only_values(result):
            raise CaptureError(f"{memoized.__qualname__} keeps an object for each size, which could be changed")
        return result

    vars(call).update(cache_clear=memoized.cache_clear, cache_info=memoized.cache_info, **vars(memoized))
    return call


def _is_only_values(result: Any) -> bool:
    if isinstance(result, tuple):
        return all(map(_is_only_values, result))
    return type(result) in PLAIN or isinstance(result, (torch.Tensor, *SYMBOLIC))


def _holds(value: Any, kinds: Any) -> bool:
    leaves: list[Any] = []
    fx.node.map_aggregate(value, leaves.append)
    return any(isinstance(leaf, kinds) for leaf in leaves)
