"""Runs the upper part of a model as Python, and serves the modules that it calls with dispatchers of their own.

A hook then sees just what it would in the plain model, and so does `generate`, or a forward that keeps Python state.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch

from torch_modcache import huggingface, internals
from torch_modcache.guards.weight_hooks import is_weight_hook
from torch_modcache.partial.diversion import diverted, has_any_hook
from torch_modcache.partial.inner_calls import serve_inner
from torch_modcache.partial.metering import DividedWork, Gauge
from torch_modcache.partial.torch_compiled import is_torch_compiled, torch_compiled_below
from torch_modcache.reporting.journal import Answer
from torch_modcache.session.session import Session

# Python may take another branch at any time. A prime, so that a branch which comes up at regular turns is met.
CALLS_BETWEEN_LOOKS = 31
_TALK_TO_OTHER_PROCESSES = (torch.nn.parallel.DistributedDataParallel,)


class AnyDispatcher(Protocol):
    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer: ...


# Takes a module, the session, the module's name, and perhaps a label and a graph of Dynamo's.
MakeDispatcher = Callable[..., AnyDispatcher]


class ChildDispatch:
    def __init__(self, model: torch.nn.Module, session: Session, name: str, make_dispatcher: MakeDispatcher) -> None:
        self._model, self._session = model, session
        self._servers = _Servers(session, name, make_dispatcher)
        self._gauge = Gauge()
        self._arrangement: Any = None
        self._calls = 0

    @property
    def has_served(self) -> bool:
        return bool(self._servers.called)

    def forget(self) -> None:
        self._servers.dispatchers.clear()

    def has_parts(self) -> bool:
        return any(_outermost_parts(self._model, ""))

    def has_parts_with_parts(self) -> bool:
        return any(any(_outermost_parts(part, "")) for part, _ in _outermost_parts(self._model, ""))

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, may_meter: bool = True) -> Answer:
        """`function` is the model's forward, or another of its methods."""
        servers, parts = self._servers, dict(_outermost_parts(self._model, ""))
        self._arrangement = self._session.divisions, tuple(map(id, parts))
        is_due = self._gauge.is_due(self._arrangement)
        # It may call a module further down directly, as in `self.model.encoder(x)`. Diverting them all takes time, and
        # makes their guards look closer, so that is only done in a few calls.
        self._calls += 1
        if is_due or self._session.is_warming_up or not self._calls % CALLS_BETWEEN_LOOKS:
            parts = _parts_at_any_depth(self._model)
        else:
            further_down = (_submodule(self._model, name) for name in servers.called.difference(parts.values()))
            parts |= {part: name for part, name in further_down if part is not None}
        for gone in servers.dispatchers.keys() - parts.keys():
            servers.dispatchers.pop(gone, None)
        with diverted({part: partial(servers.answer, part, name) for part, name in parts.items()}):
            return self._gauge.run(function, args, kwargs, meters=is_due and may_meter)

    def newly_measured(self) -> DividedWork | None:
        """How the arithmetic of a call divides, when that has just become known."""
        measured = self._gauge.settle((self._session.divisions, self._arrangement[1]))
        self._session.is_review_due |= bool(measured)
        return measured


class _Servers:
    def __init__(self, session: Session, prefix: str, make_dispatcher: MakeDispatcher) -> None:
        self._session, self._prefix, self._make_dispatcher = session, prefix, make_dispatcher
        self.dispatchers: dict[torch.nn.Module, AnyDispatcher] = {}
        self.called: set[str] = set()

    def answer(self, part: torch.nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if (dispatcher := self.dispatchers.get(part)) is None:
            made = self._make_dispatcher(part, self._session, f"{self._prefix}.{name}".lstrip("."))
            dispatcher = self.dispatchers.setdefault(part, made)
            self.called = self.called | {name}
        return serve_inner(dispatcher.answer, args, kwargs)


def hooked_modules(model: torch.nn.Module) -> dict[str, Any]:
    """By name, with a hook of each. The model's own hooks do not count: they run outside its plan."""
    hooks = ((name, one, _user_hook(one) if name else None) for name, one in model.named_modules())
    return {name: hook for name, one, hook in hooks if hook or _communicates(one)}


def _outermost_parts(module: torch.nn.Module, prefix: str) -> Iterator[tuple[torch.nn.Module, str]]:
    for name, child in module.named_children():
        if _is_part(child):
            yield child, prefix + name
        elif not is_torch_compiled(child):
            yield from _outermost_parts(child, f"{prefix}{name}.")


def _parts_at_any_depth(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    left_alone = tuple(f"{name}." for name in torch_compiled_below(model))
    below = ((name, module) for name, module in model.named_modules() if name and not name.startswith(left_alone))
    return {module: name for name, module in below if _is_part(module)}


def _is_part(module: torch.nn.Module) -> bool:
    """A module that has hooks further down is a part too. Its own dispatcher divides it."""
    is_container = type(module).forward is torch.nn.Module.forward and "forward" not in vars(module)
    has_weights = next(module.parameters(), None) is not None  # a lone activation gains nothing
    is_left_alone = has_any_hook(module) or _communicates(module) or is_torch_compiled(module)
    return has_weights and not (is_container or is_left_alone)


def _submodule(model: torch.nn.Module, name: str) -> tuple[torch.nn.Module | None, str]:
    try:
        return model.get_submodule(name), name
    except AttributeError:
        return None, name


def _communicates(module: torch.nn.Module) -> bool:
    return isinstance(module, _TALK_TO_OTHER_PROCESSES)


def _user_hook(module: torch.nn.Module) -> Any:
    hooks = (hook for table in internals.HOOKS for hook in vars(module)[table].values())
    return next((hook for hook in hooks if not (huggingface.is_model_code(hook) or is_weight_hook(hook))), None)
