"""What `wrap` returns for a function, and for a pipeline of modules."""

import copy
import functools
import pkgutil
import types
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakKeyDictionary

import torch

from torch_modcache.huggingface.pipelines import methods_for, modules_of
from torch_modcache.options import Options
from torch_modcache.partial.metering import Gauge
from torch_modcache.planning.functions import module_for
from torch_modcache.planning.placement import require_matching_patterns
from torch_modcache.session.session import Session
from torch_modcache.wrapper.methods import one_call_of_many_parts, serve_user
from torch_modcache.wrapper.module import Wrapper, dispatcher_of, replaced_forward_of, wrapper_in_session
from torch_modcache.wrapper.module_dispatcher import ModuleDispatcher

_ASSIGNMENTS_WORTH_A_WARNING = 3
_TAKING_TURNS = (
    "a plain model that is assigned to a pipeline is wrapped anew each time, so its next call runs eagerly. "
    "If models take turns, wrap each model yourself, and assign the wrappers."
)


class WrappedFunction:
    """Its `__dict__` has the function's own attributes, as with any decorator."""

    __slots__ = ("__dict__", "__weakref__", "_modcache_dispatcher")

    def __init__(self, function: Callable[..., Any], options: Options, secret: bytes | None = None) -> None:
        plain = function._modcache_dispatcher.model.forward if isinstance(function, WrappedFunction) else function
        functools.update_wrapper(self, plain, updated=())
        self._modcache_dispatcher: ModuleDispatcher = ModuleDispatcher(module_for(plain), Session(options, secret))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]
        dispatcher = self._modcache_dispatcher
        return serve_user(dispatcher.session, dispatcher.answer, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(vars(self)["__wrapped__"], types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __repr__(self) -> str:
        return f"<wrapped {vars(self)['__wrapped__']!r}>"

    def __reduce__(self) -> Any:
        """As a decorator, it has taken the name under which pickle would look for the function."""
        name = vars(self).get("__qualname__", "<none>")
        if "<" not in name and pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
            return name
        return WrappedFunction, (vars(self)["__wrapped__"], self._modcache_dispatcher.session.options)


class WrappedPipeline:
    __slots__ = ()
    _modcache_session: Session
    _modcache_gauge: Gauge
    _modcache_assignments: WeakKeyDictionary[torch.nn.Module, int]  # how often each plain model has been wrapped

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Transformers saves a custom pipeline's code only if this is the class that was registered."""
        return type(self).__bases__[-1]

    def __setattr__(self, name: str, value: Any) -> None:
        """A model that is put in later, as one with a merged adapter, would otherwise run eagerly."""
        earlier = vars(self).get(name)
        if isinstance(value, torch.nn.Module) and not isinstance(value, Wrapper):
            is_served_already = _is_own_wrapper(self, earlier) and _stands_for(earlier, value)
            value = earlier if is_served_already else _wrapped_for(self, name, value)
        super().__setattr__(name, value)
        if value is earlier:
            return
        if isinstance(earlier, Wrapper):
            self._modcache_session.let_go_of(dispatcher_of(earlier).model)
        if isinstance(earlier, Wrapper) or isinstance(value, Wrapper):
            object.__setattr__(self, "_modcache_gauge", Gauge())

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = object.__new__(self.__class__)
        vars(plain).update(vars(self))
        return wrap_pipeline, (plain, self._modcache_session.options, None, list(_assigned_wrappers(self)))


def _is_own_wrapper(pipeline: WrappedPipeline, value: Any) -> bool:
    return isinstance(value, Wrapper) and dispatcher_of(value).session is pipeline._modcache_session


def _stands_for(wrapper: Any, model: torch.nn.Module) -> bool:
    return dispatcher_of(wrapper).model is model and not replaced_forward_of(wrapper)


def _assigned_wrappers(pipeline: WrappedPipeline) -> dict[str, Wrapper]:
    """Those that it has not made itself, which have options of their own."""
    wrappers = {name: one for name, one in modules_of(pipeline).items() if isinstance(one, Wrapper)}
    return {name: one for name, one in wrappers.items() if not _is_own_wrapper(pipeline, one)}


def _wrapped_for(pipeline: WrappedPipeline, name: str, model: torch.nn.Module) -> torch.nn.Module:
    """The pipeline keeps no wrapper of a replaced model, since that would keep its weights alive."""
    session, assignments = pipeline._modcache_session, pipeline._modcache_assignments
    require_matching_patterns(session.options, torch.nn.ModuleDict({**modules_of(pipeline), name: model}))
    assignments[model] = assignments.get(model, 0) + 1
    if assignments[model] >= _ASSIGNMENTS_WORTH_A_WARNING:
        session.journal.warn_once("taking turns", _TAKING_TURNS)
    return wrapper_in_session(model, session, name)


def sessions_in(pipeline: WrappedPipeline) -> list[Session]:
    """Its own, and those of the wrappers that have been assigned to it."""
    others = (dispatcher_of(one).session for one in _assigned_wrappers(pipeline).values())
    return [pipeline._modcache_session, *dict.fromkeys(others)]


def wrap_pipeline(pipeline: Any, options: Options, secret: bytes | None = None, kept: Collection[str] = ()) -> Any:
    """A shallow copy of the pipeline, whose modules are wrapped and share one report. `kept` ones stay as they are."""
    session, wrapped = Session(options, secret), object.__new__(_pipeline_class(pipeline.__class__))
    if not (modules := modules_of(pipeline)):  # as when its model belongs to another runtime
        session.answer_eagerly(f"this {type(pipeline).__name__} holds no torch.nn.Module", "")
    vars(wrapped).update(copy.copy(vars(pipeline)))
    wrappers = {name: wrapper_in_session(one, session, name) for name, one in modules.items() if name not in kept}
    vars(wrapped).update(wrappers)
    object.__setattr__(wrapped, "_modcache_session", session)
    object.__setattr__(wrapped, "_modcache_gauge", Gauge())
    object.__setattr__(wrapped, "_modcache_assignments", WeakKeyDictionary())
    return wrapped


def _pipeline_class(base: Any) -> Any:
    @functools.wraps(base.__call__)
    def call(self: WrappedPipeline, /, *args: Any, **kwargs: Any) -> Any:
        session, gauge = self._modcache_session, self._modcache_gauge
        with one_call_of_many_parts(session):
            answer = gauge.run(base.__call__, (self, *args), kwargs, meters=gauge.is_due(session.divisions))
        session.is_review_due |= bool(gauge.settle(session.divisions))
        session.conclude(answer)
        return answer.result

    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return base(*args, **kwargs)  # `from_pretrained` and the like should give a plain pipeline

    slots = ("_modcache_session", "_modcache_gauge", "_modcache_assignments")
    members = {"__slots__": slots, "__call__": call, "__new__": new}
    return type(base.__name__, (WrappedPipeline, base), {**members, **methods_for(base), "__module__": base.__module__})
