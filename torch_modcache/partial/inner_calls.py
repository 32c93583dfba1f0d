"""What happens around each call that a method, a pipeline or a divided forward makes to a module."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch_modcache.planning.divider import Serve
from torch_modcache.reporting.journal import Answer

# Returns whether it has dealt with the call, and so with the calls inside it.
Listener = Callable[[Serve, tuple[Any, ...], dict[str, Any]], bool]


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()


@contextmanager
def announced_to(listener: Listener | None) -> Iterator[None]:
    """The listener hears of each call before it is served."""
    outer, _thread.listener = _thread.listener, listener
    try:
        yield
    finally:
        _thread.listener = outer


def serve_inner(serve: Serve, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
    if (listener := _thread.listener) is None:
        return serve(args, kwargs)
    with announced_to(None):
        is_dealt_with = listener(serve, args, kwargs)
    with announced_to(None if is_dealt_with else listener):
        return serve(args, kwargs)
