"""A wrapper's `forward`, and the functions that libraries set in its place."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.partial import torch_compiled
from torch_modcache.wrapper.methods import serve_user

_WRAPPED_AGAIN = (
    "the forward that was set on the earlier wrapper is kept, and what it calls of that wrapper keeps the earlier "
    "options and report. Replace forward after the last wrap, or remove it first with `del fast.forward`."
)


class Forward:
    """A data descriptor, so that it wins over a `forward` that a library has put in the shared `__dict__`."""

    def __init__(self, original: Any, store: Callable[[Any, Any], None]) -> None:
        """`store` gives a wrapper the forward that has been set on it, or None."""
        self._function = functools.update_wrapper(_new_forward(), original) if original else _new_forward()
        self._store = store

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self._function
        if wrapper._modcache_forward is not None:
            return wrapper._modcache_forward
        if torch.compiler.is_dynamo_compiling():
            return wrapper._modcache_dispatcher.model.forward
        return types.MethodType(self._function, wrapper)

    def __set__(self, wrapper: Any, forward: Any) -> None:
        if hasattr(forward, internals.MARK_OF_COMPILED):
            wrapper._modcache_dispatcher.session.answer_eagerly(torch_compiled.REASON, "")
        model, function = wrapper._modcache_dispatcher.model, _function_bound_to(wrapper, forward)
        # Accelerate puts forward back by taking off every decorator: ours, and those of the model's own forward.
        is_the_models = function in _with_all_it_decorates(getattr(self._function, "__wrapped__", None))
        if is_the_models and function is not getattr(model.forward, "__func__", None):
            model.forward = types.MethodType(function, model)
        # Any other usually calls the one it replaces. In the shared __dict__ it would call itself.
        self._store(wrapper, None if is_the_models or _is_ours(function) else forward)

    def __delete__(self, wrapper: Any) -> None:
        self._store(wrapper, None)


def carried_over(forward: Any, earlier: Any, wrapper: Any) -> Any:
    """The forward that has been set on an earlier wrapper, or None, as a new wrapper of that model should have it."""
    function = _function_bound_to(earlier, forward)
    if forward is not None and not any(map(_is_ours, _with_all_it_decorates(function))):
        wrapper._modcache_dispatcher.session.journal.warn_once("replaced forward", _WRAPPED_AGAIN)
    return forward if function is None else types.MethodType(function, wrapper)


def _new_forward() -> Any:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._modcache_dispatcher
        if torch.compiler.is_dynamo_compiling():  # it was bound before Dynamo began
            return dispatcher.model.forward(*args, **kwargs)
        return serve_user(dispatcher.session, dispatcher.answer, args, kwargs)

    return forward


_OUR_CODE = _new_forward().__code__  # which every wrapper class's forward has


def _is_ours(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and function.__code__ is _OUR_CODE


def _function_bound_to(wrapper: Any, forward: Any) -> Any:
    return forward.__func__ if isinstance(forward, types.MethodType) and forward.__self__ is wrapper else None


def _with_all_it_decorates(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)
