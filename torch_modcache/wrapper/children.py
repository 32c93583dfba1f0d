"""Runs the upper part of a model as Python, and serves the modules that it calls with dispatchers of their own.

A hook then sees just what it would in the plain model, and so does `generate`, or a forward that keeps Python state.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from torch_modcache import huggingface, internals
from torch_modcache.concurrency import new_lock
from torch_modcache.patches import undone_afterwards
from torch_modcache.reporting.journal import Answer

Serve = Callable[[tuple[Any, ...], dict[str, Any]], Answer]

_TALK_TO_OTHER_PROCESSES = (torch.nn.parallel.DistributedDataParallel,)


class _Active(threading.local):
    def __init__(self) -> None:
        self.served: Mapping[int, Serve] = {}
        self.compiled = False


_active = _Active()
_lock = new_lock()


class _Redirect:
    """Stands in a module's call slot while some thread needs it. Other threads' calls pass through."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.users = module, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        serve = _active.served.get(id(self.module))
        if serve is None or _has_any_hook(self.module):
            return internals.module_call(self.module, *args, **kwargs)
        result, compiled = undiverted(serve, args, kwargs)
        _active.compiled |= compiled
        return result


def undiverted(serve: Serve, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
    """What a dispatcher calls below itself belongs to its own plan."""
    served, _active.served = _active.served, {}
    try:
        return serve(args, kwargs)
    finally:
        _active.served = served


@contextmanager
def diverted(servers: Mapping[torch.nn.Module, Serve]) -> Iterator[None]:
    with _lock:
        redirects = [vars(part).setdefault(internals.CALL_OVERRIDE, _Redirect(part)) for part in servers]
        redirects = [redirect for redirect in redirects if isinstance(redirect, _Redirect)]
        for redirect in redirects:
            redirect.users += 1
    outer = _active.served, _active.compiled
    _active.served, _active.compiled = {id(part): serve for part, serve in servers.items()}, False
    try:
        with undone_afterwards(partial(_release, redirects)):
            yield
    finally:
        _active.served, _active.compiled = outer


def _release(redirects: list[_Redirect]) -> None:
    with _lock:
        for redirect in redirects:
            redirect.users -= 1
            if not redirect.users:
                del vars(redirect.module)[internals.CALL_OVERRIDE]


class ChildDispatch:
    def __init__(self, model: torch.nn.Module, make_server: Callable[[torch.nn.Module, str], Serve]) -> None:
        self._model, self._make_server = model, make_server
        self._servers: dict[torch.nn.Module, Serve] = {}

    def hooked_modules(self) -> list[str]:
        """The model's own hooks do not count: they run outside its plan."""
        modules = self._model.named_modules()
        return [name for name, one in modules if (name and _has_user_hook(one)) or _communicates(one)]

    def forget(self) -> None:
        self._servers = {}

    def has_parts(self) -> bool:
        return any(_hook_free_parts(self._model, ""))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        with diverted(self.servers_for(dict(_hook_free_parts(self._model, "")))):
            result = self._model.forward(*args, **kwargs)
            return Answer(result, _active.compiled)

    def servers_for(self, parts: Mapping[torch.nn.Module, str]) -> dict[torch.nn.Module, Serve]:
        known = self._servers
        self._servers = {part: known.get(part) or self._make_server(part, name) for part, name in parts.items()}
        return self._servers


def _hook_free_parts(module: torch.nn.Module, prefix: str) -> Iterator[tuple[torch.nn.Module, str]]:
    for name, child in module.named_children():
        is_container = type(child).forward is torch.nn.Module.forward
        needs_python = (_has_user_hook(one) or _communicates(one) for one in child.modules())
        if is_container or _has_any_hook(child) or any(needs_python):
            yield from _hook_free_parts(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:  # a lone activation gains nothing
            yield child, prefix + name


def _communicates(module: torch.nn.Module) -> bool:
    return isinstance(module, _TALK_TO_OTHER_PROCESSES)


def _has_any_hook(module: torch.nn.Module) -> bool:
    return any(vars(module)[hooks] for hooks in internals.HOOKS)


def _has_user_hook(module: torch.nn.Module) -> bool:
    hooks = (hook for table in internals.HOOKS for hook in vars(module)[table].values())
    return any(not huggingface.is_model_code(hook) for hook in hooks)
