"""The back end that Dynamo sees: for a wrapped model that is not one graph, and for `torch.compile` itself."""

import threading
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from torch_modcache.capture.dynamo import Fragment, through_dynamo
from torch_modcache.runtime.context import Context
from torch_modcache.runtime.detour import Answer
from torch_modcache.runtime.options import Options


class _Serving(threading.local):
    owner: "Fragments | None" = None
    compiled = False


_serving = _Serving()
_unwrapped: dict[str, "Fragments"] = {}  # what torch.compile has sent by itself, by its options; the latest last


class Fragments:
    """The engines for the graphs of one module. Dynamo keeps graphs with the code, so equal modules share them."""

    def __init__(self, context: Context, name: str, model: torch.nn.Module | None = None) -> None:
        self.context, self._name, self._numbers = context, name, count(1)
        self._forward: Any = None if model is None else through_dynamo(model.forward, _backend_of_wrappers)
        self._engines: WeakKeyDictionary[Fragment, Any] = WeakKeyDictionary()

    def run(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        """`reason` says why the module is not one graph."""
        outer = _serving.owner, _serving.compiled
        _serving.owner, _serving.compiled = self, False
        try:
            answer = self._forward(*args, **kwargs), _serving.compiled
        finally:
            _serving.owner, _serving.compiled = outer
        if not self._engines:
            self.context.answer_eagerly(f"{reason}, and Dynamo finds no graph around that", self._name)
        return answer

    def answer(self, fragment: Fragment, args: tuple[Any, ...]) -> Answer:
        from torch_modcache.runtime.engine import Engine  # which leads here for what it cannot capture

        if fragment not in self._engines:
            label = f"{self._name} part {next(self._numbers)}".strip()
            self._engines[fragment] = Engine(fragment.module, self.context, self._name, label, fragment)
        answer: Answer = self._engines[fragment].answer(args, {})
        return answer


def _backend_of_wrappers(graph: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    fragment = Fragment(graph)

    def run(*args: Any) -> Any:
        if _serving.owner is None:
            return fragment.module.forward(*args)
        result, compiled = _serving.owner.answer(fragment, args)
        _serving.compiled |= compiled
        return result

    return run


def backend(graph: fx.GraphModule, examples: Any, options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """`options` takes the keyword arguments of `wrap`, from `devices` to `strict`, and `check`."""
    key, fragment = repr(options), Fragment(graph)
    owner = _unwrapped.pop(key, None) or Fragments(Context(Options(**options or {})), "")
    _unwrapped[key] = owner

    def run(*args: Any) -> Any:
        return owner.context.journal.count(owner.answer(fragment, args))

    return run


def latest_context() -> Context | None:
    return next((owner.context for owner in reversed(_unwrapped.values())), None)
