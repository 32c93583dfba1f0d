"""Keeps a model with forward hooks mostly compiled.

A module that has a hook, and the modules above it, run as Python, so the hook sees just what it would in the plain
model. Each hook-free module below them is served by an engine of its own.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_modcache import internals

Serve = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, bool]]

# Transformers collects hidden states with hooks. They are part of its models, and are traced with them.
_MODEL_CODE = ("transformers.",)


class _Active(threading.local):
    def __init__(self) -> None:
        self.served: dict[int, Serve] = {}
        self.compiled = False


_active = _Active()
_lock = threading.Lock()


class _Redirect:
    """Stands in a module's call slot while some thread needs it. Other threads' calls pass through."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.users = module, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        serve = _active.served.get(id(self.module))
        if serve is None or _has_any_hook(self.module):
            return internals.module_call(self.module, *args, **kwargs)
        result, compiled = serve(args, kwargs)
        _active.compiled |= compiled
        return result


class HookDetour:
    def __init__(self, model: torch.nn.Module, make_server: Callable[[torch.nn.Module, str], Serve]) -> None:
        self._model, self._make_server = model, make_server
        self._servers: dict[int, Serve] = {}  # each holds its module, so no id is used again

    def hooked_modules(self) -> list[str]:
        hooked = [name for name, module in self._model.named_modules() if name and _has_user_hook(module)]
        if not hooked:
            self._servers = {}
        return hooked

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        parts = dict(_hook_free_parts(self._model, ""))
        known = self._servers
        self._servers = {id(part): known.get(id(part)) or self._make_server(part, name) for part, name in parts.items()}
        with _lock:
            redirects = [vars(part).setdefault(internals.CALL_OVERRIDE, _Redirect(part)) for part in parts]
            redirects = [redirect for redirect in redirects if isinstance(redirect, _Redirect)]
            for redirect in redirects:
                redirect.users += 1
        outer = _active.served, _active.compiled
        _active.served, _active.compiled = self._servers, False
        try:
            return self._model.forward(*args, **kwargs), _active.compiled
        finally:
            _active.served, _active.compiled = outer
            with _lock:
                for redirect in redirects:
                    redirect.users -= 1
                    if not redirect.users:
                        del vars(redirect.module)[internals.CALL_OVERRIDE]


def _hook_free_parts(module: torch.nn.Module, prefix: str) -> Iterator[tuple[torch.nn.Module, str]]:
    for name, child in module.named_children():
        is_container = type(child).forward is torch.nn.Module.forward
        if is_container or _has_any_hook(child) or any(map(_has_user_hook, child.modules())):
            yield from _hook_free_parts(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:  # a lone activation gains nothing
            yield child, prefix + name


def _has_any_hook(module: torch.nn.Module) -> bool:
    return any(vars(module)[hooks] for hooks in internals.FORWARD_HOOKS)


def _has_user_hook(module: torch.nn.Module) -> bool:
    hooks = (hook for table in internals.FORWARD_HOOKS for hook in vars(module)[table].values())
    return any(not str(getattr(hook, "__module__", "")).startswith(_MODEL_CODE) for hook in hooks)
