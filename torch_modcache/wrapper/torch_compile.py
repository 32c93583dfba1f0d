"""What `torch.compile(backend="modcache")` calls."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from torch_modcache.capture.dynamo import DynamoGraph
from torch_modcache.options import Options
from torch_modcache.wrapper.dispatcher import Dispatcher
from torch_modcache.wrapper.dynamo import DynamoDispatch
from torch_modcache.wrapper.session import Session

_by_options: dict[str, DynamoDispatch] = {}  # the latest last


def backend(module: fx.GraphModule, examples: Any, options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """`options` takes the keyword arguments of `wrap`, from `devices` to `strict`, and `check`."""
    key, graph = repr(options), DynamoGraph(module)
    owner = _by_options.pop(key, None) or DynamoDispatch(Session(Options(**options or {})), "", Dispatcher)
    _by_options[key] = owner

    def run(*args: Any) -> Any:
        return owner.session.journal.count(owner.answer(graph, args))

    return run


def latest_session() -> Session | None:
    return next((owner.session for owner in reversed(_by_options.values())), None)
