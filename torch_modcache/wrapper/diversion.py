"""Sends one thread's calls of some modules to other functions, for a while."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.concurrency import new_lock
from torch_modcache.patches import undone_afterwards
from torch_modcache.reporting.journal import Answer
from torch_modcache.wrapper.metering import as_part

Serve = Callable[[tuple[Any, ...], dict[str, Any]], Answer]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.served: Mapping[int, Serve] = {}


_thread = _Thread()
_lock = new_lock()


class _Redirect:
    """Stands in a module's call slot while some thread needs it. Other threads' calls pass through."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.users = module, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        serve = _thread.served.get(id(self.module))
        if serve is None or has_any_hook(self.module):
            return internals.module_call(self.module, *args, **kwargs)
        return serve_part(serve, args, kwargs).result


def serve_part(serve: Serve, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
    """What a dispatcher calls below itself belongs to its own plan, and is not diverted."""
    served, _thread.served = _thread.served, {}
    try:
        return as_part(serve, args, kwargs)
    finally:
        _thread.served = served


@contextmanager
def diverted(servers: Mapping[torch.nn.Module, Serve]) -> Iterator[None]:
    with _lock:
        redirects = [vars(part).setdefault(internals.CALL_OVERRIDE, _Redirect(part)) for part in servers]
        redirects = [redirect for redirect in redirects if isinstance(redirect, _Redirect)]
        for redirect in redirects:
            redirect.users += 1
    outer, _thread.served = _thread.served, {id(part): serve for part, serve in servers.items()}
    try:
        with undone_afterwards(partial(_release, redirects)):
            yield
    finally:
        _thread.served = outer


def _release(redirects: list[_Redirect]) -> None:
    with _lock:
        for redirect in redirects:
            redirect.users -= 1
            if not redirect.users and vars(redirect.module).get(internals.CALL_OVERRIDE) is redirect:
                del vars(redirect.module)[internals.CALL_OVERRIDE]


def has_any_hook(module: torch.nn.Module) -> bool:
    return any(vars(module)[hooks] for hooks in internals.HOOKS)
