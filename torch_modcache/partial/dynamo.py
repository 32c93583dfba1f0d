"""Serves a forward that is not one graph: Dynamo finds its graphs, and each gets a dispatcher of its own."""

import threading
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from torch_modcache.capture.dynamo import DynamoGraph, through_dynamo
from torch_modcache.partial.children import AnyDispatcher, MakeDispatcher
from torch_modcache.partial.metering import as_part
from torch_modcache.reporting.journal import Answer
from torch_modcache.session.session import Session


class _Serving(threading.local):
    owner: "DynamoDispatch | None" = None


_serving = _Serving()


class DynamoDispatch:
    """The dispatchers for the graphs of one module. Dynamo keeps graphs with the code, so equal modules share them."""

    def __init__(
        self, session: Session, name: str, make_dispatcher: MakeDispatcher, model: torch.nn.Module | None = None
    ) -> None:
        self.session, self._name, self._make_dispatcher, self._numbers = session, name, make_dispatcher, count(1)
        self._forward: Any = model is not None and through_dynamo(model.forward, _backend_of_wrappers, session.journal)
        self._dispatchers: WeakKeyDictionary[DynamoGraph, AnyDispatcher] = WeakKeyDictionary()

    @property
    def has_graphs(self) -> bool:
        return bool(self._dispatchers)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, _serving.owner = _serving.owner, self
        try:
            return self._forward(*args, **kwargs)
        finally:
            _serving.owner = outer

    def answer(self, graph: DynamoGraph, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if graph not in self._dispatchers:
            label = f"{self._name} part {next(self._numbers)}".strip()
            self._dispatchers[graph] = self._make_dispatcher(graph.module, self.session, self._name, label, graph)
        return self._dispatchers[graph].answer(args, kwargs)


def _backend_of_wrappers(module: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    graph = DynamoGraph(module)

    def run(*args: Any) -> Any:
        if _serving.owner is None:
            return graph.module.forward(*args)
        return as_part(partial(_serving.owner.answer, graph), args, {}).result

    return run
