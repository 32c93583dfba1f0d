"""Serves a model's methods other than forward, such as `decode`, `generate` or `training_step`.

A method runs as Python, and the modules that it calls are compiled. One that turns out to do much arithmetic of its
own is traced as a whole, as a forward is.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from torch_modcache import huggingface
from torch_modcache.generation.auto_compile import without_auto_compile
from torch_modcache.generation.caches import growing_caches
from torch_modcache.generation.recording import note_generation
from torch_modcache.guards import watcher
from torch_modcache.partial import metering
from torch_modcache.partial.children import CALLS_BETWEEN_LOOKS, ChildDispatch
from torch_modcache.partial.diversion import serve_part
from torch_modcache.partial.division import SHARE_WORTH_CAPTURING
from torch_modcache.partial.inner_calls import serve_inner
from torch_modcache.planning.divider import Serve
from torch_modcache.planning.functions import module_for
from torch_modcache.process.patches import undone_afterwards
from torch_modcache.reporting.journal import Answer
from torch_modcache.reporting.work import Work
from torch_modcache.session.session import Session
from torch_modcache.wrapper.module_dispatcher import ModuleDispatcher

_CALLS_ALWAYS_WATCHED = 4


class _Thread(threading.local):
    computing: tuple["Methods", ...] = ()  # the wrappers that are inside a method which was given tensors


_thread = _Thread()


def serve_user(session: Session, serve: Serve, args: tuple[Any, ...], kwargs: dict[str, Any], label: Any = "") -> Any:
    """The way in for each call that the report counts."""
    if metering.current.work is None:
        answer = serve_inner(serve, args, kwargs)
    else:
        answer = serve_part(functools.partial(serve_inner, serve), args, kwargs)
    if not session.uses.methods_under_way:
        session.conclude(answer, label)
    return session.journal.count(answer)


def served_methods(kind: type) -> list[str]:
    """The names of the public methods that a class adds to nn.Module."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    own = (name for name in members if not (name.startswith("_") or hasattr(torch.nn.Module, name)))
    return [name for name in own if isinstance(members[name], types.FunctionType)]


class Methods:
    """Those of one wrapper."""

    def __init__(self, model: torch.nn.Module, session: Session, name: str) -> None:
        self._model, self._session, self._name = model, session, name
        self._known: dict[str, _Method] = {}
        # Shared, so that a child which several methods call has one set of plans.
        self._parts: dict[str, _CountedPart] = {}

    def dispatchers_of_parts(self) -> list[ModuleDispatcher]:
        return [part.dispatcher for part in self._parts.values()]

    def call(self, name: str, wrapper: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self in _thread.computing or watcher.state.watching:
            return function(wrapper, *args, **kwargs)
        if (method := self._known.get(name)) is None:
            make_part = functools.partial(_part_for, self._parts)
            method = self._known.setdefault(name, _Method(self._model, self._session, self._name, name, make_part))
        if inspect.isgeneratorfunction(function):
            return _resumed_by(method.resume, function(wrapper, *args, **kwargs))
        if inspect.iscoroutinefunction(function):
            return _awaited_by(method.resume, function, (wrapper, *args), kwargs)
        if name == huggingface.GENERATE:
            note_generation(wrapper, args, kwargs)
        # A method that is given tensors answers for the methods that it calls. Lightning's `optimizer_step` does not.
        outer = _thread.computing
        _thread.computing = (*outer, self) if _holds_tensors([args, kwargs]) else outer
        try:
            with growing_caches(kwargs) if name == huggingface.GENERATE else nullcontext(), without_auto_compile():
                return method.call(wrapper, function, args, kwargs)
        finally:
            _thread.computing = outer


def _resumed_by(run: Callable[[Callable[..., Any], Any], Any], generator: Any) -> Generator[Any, Any, Any]:
    """Passes everything on, as `yield from` does."""
    step, value = generator.send, None
    while True:
        try:
            item = run(step, value)
        except StopIteration as end:
            return end.value
        try:
            step, value = generator.send, (yield item)
        except BaseException as error:
            step, value = generator.throw, error


async def _awaited_by(run: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    @types.coroutine
    def steps() -> Generator[Any, Any, Any]:
        return (yield from _resumed_by(run, function(*args, **kwargs)))

    return await steps()


class _CountedPart:
    """Each call of it counts in the report, as one of forward does."""

    def __init__(self, dispatcher: ModuleDispatcher) -> None:
        self.dispatcher = dispatcher

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        self.dispatcher.session.journal.count(answer := self.dispatcher.answer(args, kwargs))
        return answer


def _part_for(parts: dict[str, _CountedPart], module: torch.nn.Module, session: Session, name: str) -> _CountedPart:
    if name not in parts or parts[name].dispatcher.model is not module:
        parts[name] = _CountedPart(ModuleDispatcher(module, session, name))
    return parts[name]


class _Method:
    def __init__(self, model: torch.nn.Module, session: Session, prefix: str, name: str, make_part: Any) -> None:
        self._model, self._session, self._prefix, self._name = model, session, prefix, name
        self._children = ChildDispatch(model, session, prefix, make_part)
        self._whole: ModuleDispatcher | None = None
        self._function: Callable[..., Any] | None = None  # that `_whole` is for
        self._idle_calls = 0  # in which it has computed nothing

    def call(self, wrapper: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        session = self._session
        # Traced whole, the method has the plain model as `self`, which lacks a forward that was set on the wrapper.
        if self._whole and function is self._function and not wrapper._modcache_forward:
            session.uses.start_divided_call()
            result = serve_user(session, self._whole.answer, args, kwargs)
            return wrapper if result is self._model else result
        # Most methods compute nothing, and a framework may call dozens of them for each step.
        is_idle = self._idle_calls >= _CALLS_ALWAYS_WATCHED and self._idle_calls.bit_count() > 1
        if is_idle and self._idle_calls % CALLS_BETWEEN_LOOKS and not session.is_warming_up:
            self._idle_calls += 1
            return function(wrapper, *args, **kwargs)

        def run(args: Any, kwargs: Any) -> Answer:
            return self._children.run(function, (wrapper, *args), kwargs, _holds_tensors([args, kwargs]))

        with one_call_of_many_parts(session):
            answer = run(args, kwargs) if metering.current.work is None else serve_part(run, args, kwargs)
        work: Any = answer.work
        has_products = bool(work.meter and (work.meter.own_products or work.meter.refused))
        if not (work.parts or has_products or self._children.has_served):
            self._idle_calls += 1
            return answer.result
        self._idle_calls = 0
        self._consider_tracing_whole(function)
        if work.parts and not (work.meter or self._children.has_served):  # it has only driven other methods
            # Many compute nothing, such as the hooks that follow Lightning's `training_step`.
            if not (computing := [part for part in work.parts if _has_reached_a_dispatcher(part)]):
                return answer.result
            answer = answer._replace(work=computing[-1])
        if not session.uses.methods_under_way:
            session.conclude(answer)
        return answer.result

    def resume(self, step: Callable[..., Any], value: Any) -> Any:
        """Runs a generator up to its next `yield`, or a coroutine until it has to wait."""
        with one_call_of_many_parts(self._session):
            answer = self._children.run(step, (value,), {})
        work: Any = answer.work
        if work.parts and not self._session.uses.methods_under_way:
            self._children.newly_measured()
            self._session.conclude(answer)
        return answer.result

    def _consider_tracing_whole(self, function: Callable[..., Any]) -> None:
        measured = self._children.newly_measured()
        if not (measured and measured.meter) or self._name == huggingface.GENERATE:  # whose length depends on values
            return
        if measured.meter.own_products > SHARE_WORTH_CAPTURING * measured.arithmetic().total:
            module, label = module_for(types.MethodType(function, self._model)), f"{self._prefix}.{self._name}"
            whole = ModuleDispatcher(module, self._session, self._prefix, label.lstrip("."))
            self._whole, self._function = whole, function
            self._session.divisions += 1


@contextmanager
def one_call_of_many_parts(session: Session) -> Iterator[None]:
    """Around a call in which several modules take turns, so that the report shows them all."""
    uses = session.uses
    uses.start_method()
    with undone_afterwards(uses.end_method):
        yield


def _has_reached_a_dispatcher(work: Work) -> bool:
    return not isinstance(work, metering.DividedWork) or any(map(_has_reached_a_dispatcher, work.parts))


def _holds_tensors(value: Any, depth: int = 3) -> bool:
    if isinstance(value, torch.Tensor):
        return True
    items = value if isinstance(value, list | tuple) else value.values() if isinstance(value, dict) else ()
    return depth > 0 and any(_holds_tensors(item, depth - 1) for item in items)
