"""Hands the growing caches of a call of `generate` to the calls of forward inside it.

The model's own loop lies between the two and passes on nothing of ours, so the caches wait in a thread-local.
`wrapper/module_dispatcher.py` reads it, and from there they travel as an argument.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_modcache import huggingface
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.partial import inner_calls


class _Thread(threading.local):
    caches: GrowingCaches | None = None  # of the innermost `generate`


generating = _Thread()


@contextmanager
def growing_caches(kwargs: dict[str, Any]) -> Iterator[None]:
    """Around a call of `generate` with these arguments."""
    outer, caches = generating.caches, GrowingCaches(_exposes_its_cache(kwargs), bool(huggingface.cache_in(kwargs)))
    generating.caches = caches
    try:
        with inner_calls.announced_to(None):  # a warm-up must not repeat a step at other sizes, on these caches
            yield
    finally:
        generating.caches = outer
        caches.earlier_calls.clear()  # first, since they hold the model's cache
        caches.release()


def _exposes_its_cache(kwargs: dict[str, Any]) -> bool:
    """Whether a call of `generate` has callbacks that may work on its cache. Streamers seldom do, and are common."""
    if not (caches := set(map(id, huggingface.cache_in(kwargs).values()))):
        return False
    criteria = kwargs.get("stopping_criteria")
    others = [kwargs.get("streamer"), *(criteria if isinstance(criteria, list) else [criteria])]
    held = (value for callback in others for value in getattr(callback, "__dict__", {}).values())
    return bool(kwargs.get("logits_processor")) or not caches.isdisjoint(map(id, held))
