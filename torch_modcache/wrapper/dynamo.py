"""Serves a forward that is not one graph: Dynamo finds its graphs, and each gets a dispatcher of its own."""

import threading
from collections.abc import Callable
from itertools import count
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import fx

from torch_modcache.capture.dynamo import DynamoGraph, through_dynamo
from torch_modcache.reporting.journal import Answer
from torch_modcache.wrapper.session import Session


class _Dispatcher(Protocol):
    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer: ...


# Takes a module, the session, the name of the module that the graph is from, a label, and the graph.
MakeDispatcher = Callable[[torch.nn.Module, Session, str, str, DynamoGraph], _Dispatcher]


class _Serving(threading.local):
    owner: "DynamoDispatch | None" = None
    ran_code = False


_serving = _Serving()


class DynamoDispatch:
    """The dispatchers for the graphs of one module. Dynamo keeps graphs with the code, so equal modules share them."""

    def __init__(
        self, session: Session, name: str, make_dispatcher: MakeDispatcher, model: torch.nn.Module | None = None
    ) -> None:
        self.session, self._name, self._make_dispatcher, self._numbers = session, name, make_dispatcher, count(1)
        self._forward: Any = None if model is None else through_dynamo(model.forward, _backend_of_wrappers)
        self._dispatchers: WeakKeyDictionary[DynamoGraph, _Dispatcher] = WeakKeyDictionary()

    def run(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        """`reason` says why the module is not one graph."""
        outer = _serving.owner, _serving.ran_code
        _serving.owner, _serving.ran_code = self, False
        try:
            result = self._forward(*args, **kwargs)
            answer = Answer(result, _serving.ran_code)
        finally:
            _serving.owner, _serving.ran_code = outer
        if not self._dispatchers:
            self.session.answer_eagerly(f"{reason}, and Dynamo finds no graph around that", self._name)
        return answer

    def answer(self, graph: DynamoGraph, args: tuple[Any, ...]) -> Answer:
        if graph not in self._dispatchers:
            label = f"{self._name} part {next(self._numbers)}".strip()
            self._dispatchers[graph] = self._make_dispatcher(graph.module, self.session, self._name, label, graph)
        return self._dispatchers[graph].answer(args, {})


def _backend_of_wrappers(module: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    graph = DynamoGraph(module)

    def run(*args: Any) -> Any:
        if _serving.owner is None:
            return graph.module.forward(*args)
        result, ran_code = _serving.owner.answer(graph, args)
        _serving.ran_code |= ran_code
        return result

    return run
