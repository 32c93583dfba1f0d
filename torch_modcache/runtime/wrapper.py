"""The object that `wrap` returns: an instance of a subclass of the model's class, with the model's own `__dict__`."""

import copy
import functools
import types
from typing import Any, TypeVar

import torch

from torch_modcache.runtime.context import Context
from torch_modcache.runtime.engine import Engine
from torch_modcache.runtime.options import Options

Model = TypeVar("Model", bound=torch.nn.Module)

# Slots, because everything in __dict__ is shared with the model.
_ENGINE, _OWN_FORWARD = "_modcache_engine", "_modcache_forward"


def make_wrapper(model: Model, options: Options) -> Model:
    if hasattr(type(model), _ENGINE):
        model = engine_of(model).model  # type: ignore[assignment]
    wrapper: Model = object.__new__(_wrapper_class(type(model)))
    object.__setattr__(wrapper, "__dict__", vars(model))
    object.__setattr__(wrapper, _ENGINE, Engine(model, Context(options)))
    object.__setattr__(wrapper, _OWN_FORWARD, None)
    return wrapper


def engine_of(wrapper: torch.nn.Module) -> Engine:
    if not hasattr(type(wrapper), _ENGINE):
        raise TypeError(f"expected what torch_modcache.wrap returned, not a plain {type(wrapper).__name__}")
    engine: Engine = getattr(wrapper, _ENGINE)
    return engine


def restore_wrapper(model: Model, options: dict[str, Any]) -> Model:
    """Users' pickles name this function, so it keeps its place and its arguments."""
    return make_wrapper(model, Options(**options))


class _Forward:
    """A data descriptor, so that it wins over a `forward` that a library has put in the shared `__dict__`."""

    def __init__(self, original: Any) -> None:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            engine = self._modcache_engine
            journal = engine.context.journal
            result, compiled = engine.answer(args, kwargs)
            if compiled:
                journal.compiled_calls += 1
            else:
                journal.eager_calls += 1
            return result

        self._function = functools.update_wrapper(forward, original) if original else forward

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self._function
        return wrapper._modcache_forward or types.MethodType(self._function, wrapper)

    def __set__(self, wrapper: Any, forward: Any) -> None:
        # Such a forward usually calls the one it replaces. In the shared __dict__ it would call itself.
        object.__setattr__(wrapper, _OWN_FORWARD, forward)

    def __delete__(self, wrapper: Any) -> None:
        self.__set__(wrapper, None)


def _wrapper_class(base: type[torch.nn.Module]) -> Any:
    for known in type.__subclasses__(base):  # held weakly, so a class that a notebook has redefined can go
        if _ENGINE in vars(known):
            return known

    def reduce(self: Any, protocol: int) -> Any:
        engine = engine_of(self)
        return restore_wrapper, (engine.model, vars(engine.context.options))

    def copier(copy_model: Any) -> Any:
        return lambda self, *memo: make_wrapper(
            copy_model(engine_of(self).model, *memo), engine_of(self).context.options
        )

    members = {
        "__slots__": (_ENGINE, _OWN_FORWARD),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        # Sequential's slices and from_pretrained call type(self)(...), and should get a plain module.
        "__new__": lambda cls, *args, **kwargs: base(*args, **kwargs),
        "__reduce_ex__": reduce,
        "__copy__": copier(copy.copy),
        "__deepcopy__": copier(copy.deepcopy),
        "_replicate_for_data_parallel": lambda self: engine_of(self).model._replicate_for_data_parallel(),
        "forward": _Forward(None if issubclass(base, torch.jit.ScriptModule) else base.forward),
    }
    return types.new_class(base.__name__, (base,), exec_body=lambda namespace: namespace.update(members))
