"""The object that `wrap` returns: an instance of a subclass of the model's class, with the model's own `__dict__`."""

import copy
import functools
import types
from typing import Any, ClassVar, TypeVar

import torch

from torch_modcache import huggingface, internals
from torch_modcache.encryption.pickling import is_decrypted, note_as_decrypted, refuse_pickling
from torch_modcache.generation import token_loop
from torch_modcache.generation.token_bans import with_quicker_bans
from torch_modcache.guards.structure import slot_names
from torch_modcache.options import Options
from torch_modcache.partial import torch_compiled
from torch_modcache.partial.diversion import has_any_hook
from torch_modcache.session.session import Session
from torch_modcache.wrapper.forward import Forward, carried_over
from torch_modcache.wrapper.methods import Methods, served_methods
from torch_modcache.wrapper.module_dispatcher import ModuleDispatcher

Model = TypeVar("Model", bound=torch.nn.Module)

_set_true_class = vars(object)["__class__"].__set__


class Wrapper(torch.nn.Module):
    # Slots, because everything in __dict__ is shared with the model.
    __slots__ = ("_modcache_dispatcher", "_modcache_forward", "_modcache_methods")
    _modcache_dispatcher: ModuleDispatcher
    _modcache_forward: Any  # that has been set on the wrapper, or None
    _modcache_methods: Methods
    _modcache_is_for_replaced_forward: ClassVar[bool]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Sequential's slices and from_pretrained call type(self)(...), and should get a plain module."""
        return cls.__bases__[-1](*args, **kwargs)

    @property
    def __class__(self) -> Any:
        if type(self)._modcache_is_for_replaced_forward and torch.compiler.is_compiling():
            return type(self)  # Dynamo looks for forward in this class, and would skip the one that has been set
        return type(self._modcache_dispatcher.model)

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        """Lazy modules and parametrizations change their module's class."""
        self._modcache_dispatcher.model.__class__ = kind
        _set_true_class(self, _wrapper_class(kind, self._modcache_forward is not None))

    def __reduce_ex__(self, protocol: Any) -> Any:
        dispatcher = self._modcache_dispatcher
        if is_decrypted(dispatcher.model):
            advice = "let another process open the file itself, and write the weights with save_encrypted"
            refuse_pickling("a wrapper of encrypted weights", advice)
        arguments = dispatcher.model, vars(dispatcher.session.options)
        # The forward is the state, which comes last, since it may refer to the wrapper.
        return restore_wrapper, arguments, self._modcache_forward, None, None, restore_forward

    def __copy__(self) -> Any:
        twin = _wrapped_like(self, copy.copy(self._modcache_dispatcher.model))
        restore_forward(twin, self._modcache_forward)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        model = copy.deepcopy(self._modcache_dispatcher.model, memo)
        if id(self) not in memo:  # else the model refers to its wrapper, which has been copied with it
            twin = memo[id(self)] = _wrapped_like(self, model)
            restore_forward(twin, copy.deepcopy(self._modcache_forward, memo))
        return memo[id(self)]

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        if self.__class__.compile is torch.nn.Module.compile:  # a model may mean something else by that name
            self._modcache_dispatcher.session.answer_eagerly(torch_compiled.REASON, "")
        return super().compile(*args, **kwargs)


def _wrapped_like(wrapper: Wrapper, twin: Model) -> Model:
    dispatcher = wrapper._modcache_dispatcher
    if is_decrypted(dispatcher.model):
        note_as_decrypted(twin)
    return make_wrapper(twin, dispatcher.session.options)


def make_wrapper(model: Model, options: Options, secret: bytes | None = None) -> Model:
    return wrapper_in_session(model, Session(options, secret), "")


def wrapper_in_session(model: Model, session: Session, name: str) -> Model:
    plain = model._modcache_dispatcher.model if isinstance(model, Wrapper) else model
    if torch_compiled.has_compiled_call(plain):  # so no call would reach the dispatcher, which says why it is eager
        session.answer_eagerly(torch_compiled.REASON, name)
    wrapper: Model = object.__new__(_wrapper_class(type(plain)))
    object.__setattr__(wrapper, "__dict__", vars(plain))
    object.__setattr__(wrapper, "_modcache_dispatcher", ModuleDispatcher(plain, session, name))
    object.__setattr__(wrapper, "_modcache_methods", Methods(plain, session, name))
    restore_forward(wrapper, carried_over(replaced_forward_of(model), model, wrapper))
    return wrapper


def dispatcher_of(wrapper: Any) -> ModuleDispatcher:
    """That of a wrapped module or function."""
    if hasattr(type(wrapper), "_modcache_session"):
        raise TypeError("expected a wrapped module or function, not a pipeline; pass one of its models, such as .model")
    if not hasattr(type(wrapper), "_modcache_dispatcher"):
        raise TypeError(f"expected what torch_modcache.wrap returned, not a plain {type(wrapper).__name__}")
    dispatcher: ModuleDispatcher = wrapper._modcache_dispatcher
    return dispatcher


def dispatchers_of_parts(wrapper: Any) -> list[ModuleDispatcher]:
    """Those of the modules that its methods have called. A wrapped function has none."""
    return wrapper._modcache_methods.dispatchers_of_parts() if isinstance(wrapper, Wrapper) else []


def replaced_forward_of(model: Any) -> Any:
    """The forward that has been set on it, if it is a wrapped module. Its plans know nothing of that."""
    return model._modcache_forward if isinstance(model, Wrapper) else None


def restore_wrapper(model: Model, options: dict[str, Any]) -> Model:
    """Users' pickles name this function, so it keeps its arguments and the module name below."""
    return make_wrapper(model, Options(**options))


def restore_forward(wrapper: Any, forward: Any) -> None:
    """Users' pickles name this function too."""
    object.__setattr__(wrapper, "_modcache_forward", forward)
    _set_true_class(wrapper, _wrapper_class(type(wrapper).__bases__[-1], forward is not None))


restore_wrapper.__module__ = restore_forward.__module__ = "torch_modcache.runtime.wrapper"


class _Method:
    """It looks the model's own function up each time, since the class may be patched later."""

    def __init__(self, base: type, name: str) -> None:
        self._base, self._name = base, name
        self._served: Any = None

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        name, function = self._name, getattr(self._base, self._name)
        if wrapper is None:  # libraries compare these to tell whether a method is overridden
            return function
        if not isinstance(function, types.FunctionType) or torch.compiler.is_dynamo_compiling():
            return getattr(super(type(wrapper), wrapper), name)
        if self._served is None or self._served.__wrapped__ is not function:

            @functools.wraps(function)
            def served(self: Any, /, *args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_dynamo_compiling():  # it was bound before Dynamo began
                    return function(self, *args, **kwargs)
                return self._modcache_methods.call(name, self, function, args, kwargs)

            self._served = served
        return types.MethodType(self._served, wrapper)


def _replica_of_plain_model(wrapper: Wrapper) -> Any:
    replica = getattr(wrapper._modcache_dispatcher.model, internals.REPLICATE)()
    if wrapper._modcache_forward:
        replica.forward = wrapper._modcache_forward
    return replica


def _dispatcher_of_forward(wrapper: Any) -> ModuleDispatcher | None:
    """None if a call of the wrapper does more than go there."""
    is_plain_call = type(wrapper).__call__ is torch.nn.Module.__call__ and internals.CALL_OVERRIDE not in vars(wrapper)
    is_direct = is_plain_call and not (wrapper._modcache_forward or has_any_hook(wrapper))
    return wrapper._modcache_dispatcher if is_direct else None


def _wrapper_class(base: type[torch.nn.Module], is_for_replaced_forward: bool = False) -> Any:
    """Wrappers on which a forward is set have a class of their own, since Dynamo's guards see a change of class."""
    known: Any
    for known in type.__subclasses__(base):  # held weakly, so a class that a notebook has redefined can go
        if known.__bases__ == (Wrapper, base) and known._modcache_is_for_replaced_forward == is_for_replaced_forward:
            return known
    if slots := slot_names(base):  # type: ignore[arg-type]
        raise TypeError(
            f"a wrapper shares its model's __dict__, and cannot share the __slots__ of {base.__name__} "
            f"({', '.join(slots)}); make them ordinary attributes, or wrap a module that holds this one"
        )
    members: dict[str, Any] = {
        "__slots__": (),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "_modcache_is_for_replaced_forward": is_for_replaced_forward,
        "forward": Forward(None if issubclass(base, torch.jit.ScriptModule) else base.forward, restore_forward),
        internals.REPLICATE: _replica_of_plain_model,
    }
    members |= {name: _Method(base, name) for name in served_methods(base)}
    if hasattr(base, name := huggingface.LIST_OF_PROCESSORS):
        members[name] = with_quicker_bans(lambda self, *args, **kwargs: getattr(base, name)(self, *args, **kwargs))
    members |= token_loop.methods_for(base, _dispatcher_of_forward)
    return types.new_class(base.__name__, (Wrapper, base), exec_body=lambda namespace: namespace.update(members))
