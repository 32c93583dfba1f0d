"""The object that `wrap` returns: an instance of a subclass of the model's class, with the model's own `__dict__`."""

import copy
import functools
import types
from typing import Any, TypeVar

import torch

from torch_modcache.options import Options
from torch_modcache.wrapper.children import undiverted
from torch_modcache.wrapper.dispatcher import Dispatcher
from torch_modcache.wrapper.generation import Generation
from torch_modcache.wrapper.session import Session

Model = TypeVar("Model", bound=torch.nn.Module)


class Wrapper(torch.nn.Module):
    # Slots, because everything in __dict__ is shared with the model.
    __slots__ = ("_modcache_dispatcher", "_modcache_forward", "_modcache_generation")
    _modcache_dispatcher: Dispatcher

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Sequential's slices and from_pretrained call type(self)(...), and should get a plain module."""
        return cls.__bases__[-1](*args, **kwargs)

    @property
    def __class__(self) -> Any:
        return type(self._modcache_dispatcher.model)

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        """Lazy modules and parametrizations change their module's class."""
        self._modcache_dispatcher.model.__class__ = kind
        vars(object)["__class__"].__set__(self, _wrapper_class(kind))

    def __reduce_ex__(self, protocol: Any) -> Any:
        dispatcher = self._modcache_dispatcher
        return restore_wrapper, (dispatcher.model, vars(dispatcher.session.options))

    def __copy__(self) -> Any:
        dispatcher = self._modcache_dispatcher
        return make_wrapper(copy.copy(dispatcher.model), dispatcher.session.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        dispatcher = self._modcache_dispatcher
        return make_wrapper(copy.deepcopy(dispatcher.model, memo), dispatcher.session.options)

    def _replicate_for_data_parallel(self) -> Any:
        return self._modcache_dispatcher.model._replicate_for_data_parallel()


def make_wrapper(model: Model, options: Options, secret: bytes | None = None) -> Model:
    plain = model._modcache_dispatcher.model if isinstance(model, Wrapper) else model
    wrapper: Model = object.__new__(_wrapper_class(type(plain)))
    object.__setattr__(wrapper, "__dict__", vars(plain))
    session = Session(options, secret)
    object.__setattr__(wrapper, "_modcache_dispatcher", Dispatcher(plain, session))
    object.__setattr__(wrapper, "_modcache_generation", Generation(plain, session))
    object.__setattr__(wrapper, "_modcache_forward", None)
    return wrapper


def dispatcher_of(wrapper: torch.nn.Module) -> Dispatcher:
    if not isinstance(wrapper, Wrapper):
        raise TypeError(f"expected what torch_modcache.wrap returned, not a plain {type(wrapper).__name__}")
    return wrapper._modcache_dispatcher


def restore_wrapper(model: Model, options: dict[str, Any]) -> Model:
    """Users' pickles name this function, so it keeps its arguments and the module name below."""
    return make_wrapper(model, Options(**options))


restore_wrapper.__module__ = "torch_modcache.runtime.wrapper"


class _Forward:
    """A data descriptor, so that it wins over a `forward` that a library has put in the shared `__dict__`."""

    def __init__(self, original: Any) -> None:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            dispatcher = self._modcache_dispatcher
            session = dispatcher.session
            answer = (
                undiverted(dispatcher.answer, args, kwargs)
                if session.uses.generating
                else dispatcher.answer(args, kwargs)
            )
            return session.journal.count(answer)

        self._function = functools.update_wrapper(forward, original) if original else forward

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        if wrapper is None:
            return self._function
        if torch.compiler.is_dynamo_compiling():
            return wrapper._modcache_dispatcher.model.forward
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
