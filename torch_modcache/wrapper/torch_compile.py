"""What `torch.compile(backend="modcache")` calls."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import fx

from torch_modcache.capture.dynamo import DynamoGraph
from torch_modcache.options import Options
from torch_modcache.partial.dynamo import DynamoDispatch
from torch_modcache.session.session import Session
from torch_modcache.wrapper.methods import serve_user
from torch_modcache.wrapper.module_dispatcher import ModuleDispatcher

_by_options: dict[str, DynamoDispatch] = {}  # the latest last


def backend(module: fx.GraphModule, examples: Any, options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """`options` takes the keyword arguments of `wrap`, except `weights`, `key`, `trusted` and `license`."""
    key, graph = repr(options), DynamoGraph(module)
    owner = _by_options.pop(key, None) or DynamoDispatch(Session(Options(**options or {})), "", ModuleDispatcher)
    _by_options[key] = owner

    def run(*args: Any) -> Any:
        return serve_user(owner.session, partial(owner.answer, graph), args, {}, id(graph))

    return run


def latest_session() -> Session | None:
    return next((owner.session for owner in reversed(_by_options.values())), None)
