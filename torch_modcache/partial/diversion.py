"""Sends one thread's calls of some modules to other functions, for a while."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.partial.metering import as_part
from torch_modcache.planning.divider import Serve
from torch_modcache.process.concurrency import new_lock
from torch_modcache.process.patches import undone_afterwards
from torch_modcache.reporting.journal import Answer


class _Thread(threading.local):
    def __init__(self) -> None:
        self.served: Mapping[int, Serve] = {}
        self.replacements: Mapping[int, Callable[..., Any]] = {}


_thread = _Thread()
_lock = new_lock()


class _Redirect:
    """Stands in a module's call slot while some thread needs it. Other threads' calls pass through."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.users = module, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not has_any_hook(self.module):
            # Dynamo gets here when the user has compiled a function that calls the module.
            if not torch.compiler.is_dynamo_compiling() and (serve := _thread.served.get(id(self.module))):
                return serve_part(serve, args, kwargs).result
            if (replacement := _thread.replacements.get(id(self.module))) and not _has_hooks_for_all():
                return replacement(*args, **kwargs)
        return internals.module_call(self.module, *args, **kwargs)


def serve_part(serve: Serve, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
    """What a dispatcher calls below itself belongs to its own plan, and is not diverted."""
    served, _thread.served = _thread.served, {}
    try:
        return as_part(serve, args, kwargs)
    finally:
        _thread.served = served


@contextmanager
def diverted(servers: Mapping[torch.nn.Module, Serve]) -> Iterator[None]:
    outer, _thread.served = _thread.served, {id(part): serve for part, serve in servers.items()}
    try:
        with _redirected(servers):
            yield
    finally:
        _thread.served = outer


@contextmanager
def replaced(functions: Mapping[torch.nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each function does what its module does. It is traced in the module's place, also inside a part."""
    outer = _thread.replacements
    _thread.replacements = {**outer, **{id(module): function for module, function in functions.items()}}
    try:
        with _redirected(functions):
            yield
    finally:
        _thread.replacements = outer


def is_replaced(module: torch.nn.Module) -> bool:
    return id(module) in _thread.replacements


def _redirected(modules: Iterable[torch.nn.Module]) -> AbstractContextManager[None]:
    with _lock:
        redirects = [vars(module).setdefault(internals.CALL_OVERRIDE, _Redirect(module)) for module in modules]
        redirects = [redirect for redirect in redirects if isinstance(redirect, _Redirect)]
        for redirect in redirects:
            redirect.users += 1
    return undone_afterwards(partial(_release, redirects))


def _release(redirects: list[_Redirect]) -> None:
    with _lock:
        for redirect in redirects:
            redirect.users -= 1
            if not redirect.users and vars(redirect.module).get(internals.CALL_OVERRIDE) is redirect:
                del vars(redirect.module)[internals.CALL_OVERRIDE]


def has_any_hook(module: torch.nn.Module) -> bool:
    return any(vars(module)[hooks] for hooks in internals.HOOKS)


def _has_hooks_for_all() -> bool:
    return bool(internals.global_forward_hooks or internals.global_forward_pre_hooks)
