"""The object that `wrap` returns: an instance of a subclass of the model's class, with the model's own `__dict__`."""

import copy
import functools
import types
from typing import Any, TypeVar

import torch

from torch_modcache.runtime.context import Context
from torch_modcache.runtime.detour import undiverted
from torch_modcache.runtime.engine import Engine
from torch_modcache.runtime.generation import Generation
from torch_modcache.runtime.options import Options

Model = TypeVar("Model", bound=torch.nn.Module)


class Wrapper(torch.nn.Module):
    # Slots, because everything in __dict__ is shared with the model.
    __slots__ = ("_modcache_engine", "_modcache_forward", "_modcache_generation")
    _modcache_engine: Engine

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Sequential's slices and from_pretrained call type(self)(...), and should get a plain module."""
        return cls.__bases__[-1](*args, **kwargs)

    @property
    def __class__(self) -> Any:
        return type(self._modcache_engine.model)

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        """Lazy modules and parametrizations change their module's class."""
        self._modcache_engine.model.__class__ = kind
        vars(object)["__class__"].__set__(self, _wrapper_class(kind))

    def __reduce_ex__(self, protocol: Any) -> Any:
        engine = self._modcache_engine
        return restore_wrapper, (engine.model, vars(engine.context.options))

    def __copy__(self) -> Any:
        engine = self._modcache_engine
        return make_wrapper(copy.copy(engine.model), engine.context.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        engine = self._modcache_engine
        return make_wrapper(copy.deepcopy(engine.model, memo), engine.context.options)

    def _replicate_for_data_parallel(self) -> Any:
        return self._modcache_engine.model._replicate_for_data_parallel()


def make_wrapper(model: Model, options: Options, secret: bytes | None = None) -> Model:
    plain = model._modcache_engine.model if isinstance(model, Wrapper) else model
    wrapper: Model = object.__new__(_wrapper_class(type(plain)))
    object.__setattr__(wrapper, "__dict__", vars(plain))
    context = Context(options, secret)
    object.__setattr__(wrapper, "_modcache_engine", Engine(plain, context))
    object.__setattr__(wrapper, "_modcache_generation", Generation(plain, context))
    object.__setattr__(wrapper, "_modcache_forward", None)
    return wrapper


def engine_of(wrapper: torch.nn.Module) -> Engine:
    if not isinstance(wrapper, Wrapper):
        raise TypeError(f"expected what torch_modcache.wrap returned, not a plain {type(wrapper).__name__}")
    return wrapper._modcache_engine


def restore_wrapper(model: Model, options: dict[str, Any]) -> Model:
    """Users' pickles name this function, so it keeps its place and its arguments."""
    return make_wrapper(model, Options(**options))


class _Forward:
    """A data descriptor, so that it wins over a `forward` that a library has put in the shared `__dict__`."""

    def __init__(self, original: Any) -> None:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            engine = self._modcache_engine
            context = engine.context
            answer = undiverted(engine.answer, args, kwargs) if context.generating else engine.answer(args, kwargs)
            return context.journal.count(answer)

        self._function = functools.update_wrapper(forward, original) if original else forward

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self._function
        if torch.compiler.is_dynamo_compiling():
            return wrapper._modcache_engine.model.forward
        return wrapper._modcache_forward or types.MethodType(self._function, wrapper)

    def __set__(self, wrapper: Any, forward: Any) -> None:
        # Such a forward usually calls the one it replaces. In the shared __dict__ it would call itself.
        object.__setattr__(wrapper, "_modcache_forward", forward)

    def __delete__(self, wrapper: Any) -> None:
        self.__set__(wrapper, None)


def _generate(original: Any) -> Any:
    @functools.wraps(original)
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._modcache_generation.serving_parts():
            return original(self, *args, **kwargs)

    return generate


def _wrapper_class(base: type[torch.nn.Module]) -> Any:
    for known in type.__subclasses__(base):  # held weakly, so a class that a notebook has redefined can go
        if known.__bases__ == (Wrapper, base):
            return known
    members = {
        "__slots__": (),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "forward": _Forward(None if issubclass(base, torch.jit.ScriptModule) else base.forward),
    }
    if isinstance(generate := getattr(base, "generate", None), types.FunctionType):
        members["generate"] = _generate(generate)
    return types.new_class(base.__name__, (Wrapper, base), exec_body=lambda namespace: namespace.update(members))
