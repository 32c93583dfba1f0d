"""Chooses how the parts of a forward that is not one graph are compiled: as its children, or as Dynamo's graphs."""

import os
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

import torch

from torch_modcache.errors import CaptureError, NeedsInterpreter, NeedsPython
from torch_modcache.partial import torch_compiled
from torch_modcache.partial.children import ChildDispatch, MakeDispatcher, hooked_modules
from torch_modcache.partial.dynamo import DynamoDispatch
from torch_modcache.partial.metering import Gauge, counted_as_eager
from torch_modcache.planning.divider import Divider, Serve
from torch_modcache.reporting.journal import Answer, EventKind
from torch_modcache.reporting.work import UncountedWork
from torch_modcache.session.session import Session

# From this share of its arithmetic on, what a forward computes outside its children is worth another way of capturing.
SHARE_WORTH_CAPTURING = 0.1
DYNAMO_VARIABLE = "TORCH_MODCACHE_DYNAMO"


class Division(Divider):
    """Children come first where they are large, because their plans are cached, and are traced in the background.
    Dynamo traces again in each process, and in the caller's time.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        session: Session,
        name: str,
        label: str,
        make_dispatcher: MakeDispatcher,
        can_divide: bool,
    ) -> None:
        self._model, self._session, self._name, self._label = model, session, name, label
        self._make_dispatcher, self._can_divide = make_dispatcher, can_divide
        self._children = ChildDispatch(model, session, name, make_dispatcher)
        self._dynamo: DynamoDispatch | None = None
        self._dynamo_gauge = Gauge()
        self._prefers_dynamo: bool | None = None
        self._share_in_children: float | None = None
        self._dynamo_has_lost = self._has_initialized = self._is_divided = False

    def before_tracing(self) -> Serve | None:
        if torch_compiled.has_compiled_forward(self._model):
            return self._leave_to_torch_compile
        if hooked := hooked_modules(self._model):
            return self._around_hooks(hooked)
        # Each call of a divided forward comes here, and its division leaves such modules alone anyway.
        if not self._is_divided and (name := next(torch_compiled.torch_compiled_below(self._model), None)):
            return self._around(name, f"{name} is left to torch.compile")
        return None

    def _around_hooks(self, hooked: dict[str, Any]) -> Serve:
        tensors = chain(self._model.parameters(), self._model.buffers())
        if not self._has_initialized and any(map(torch.nn.parameter.is_lazy, tensors)):
            return self._initialize  # lazy modules remove their hooks in their first call
        name, hook = next(iter(hooked.items()))
        code = getattr(hook, "__code__", None)
        place = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
        return self._around(name, f"a hook{place} runs on {name or 'it'}")

    def _around(self, name: str, cause: str) -> Serve:
        reason = f"{cause}, so only the modules around it are compiled"
        self._session.journal.note(EventKind.EAGER, reason, name)
        self._session.cause_of_division = reason
        return partial(self._run, None)

    def after(self, error: CaptureError, may_use_dynamo: bool) -> Serve | None:
        options, journal = self._session.options, self._session.journal
        is_failure = not isinstance(error, NeedsPython)  # ours, and no property of the forward
        may_use_dynamo &= not (is_failure or isinstance(error, NeedsInterpreter) or options.cached_only)
        may_use_dynamo &= os.environ.get(DYNAMO_VARIABLE) != "0"
        if not self._can_divide or (is_failure and options.strict):
            return None
        if not (may_use_dynamo or self._children.has_parts()):
            return None
        reason = f"{error}, so only the code around that is compiled"
        journal.note(EventKind.EAGER, reason, self._label or None)
        self._session.cause_of_division = reason
        if is_failure:
            journal.warn_eager(f"{self._label or 'the model'} runs eagerly, apart from the modules in it", str(error))
        self._is_divided = True
        return partial(self._run, str(error) if may_use_dynamo else None)

    def forget(self) -> None:
        self._is_divided = False
        self._children.forget()

    def counted_as_eager(self) -> AbstractContextManager[None]:
        return counted_as_eager()

    def _leave_to_torch_compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        self._session.answer_eagerly(torch_compiled.REASON, self._label)
        with counted_as_eager():
            return Answer(self._model.forward(*args, **kwargs), False, None)

    def _initialize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        self._has_initialized = True
        return Answer(self._model.forward(*args, **kwargs), False, UncountedWork())

    def _run(self, reason_for_dynamo: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if not self._label:
            self._session.uses.start_divided_call()
        if self._prefers_dynamo is None and reason_for_dynamo:
            self._prefers_dynamo = not self._children.has_parts_with_parts()
        if reason_for_dynamo and self._prefers_dynamo:
            return self._run_through_dynamo(reason_for_dynamo, args, kwargs)
        answer = self._children.run(self._model.forward, args, kwargs)
        if (measured := self._children.newly_measured()) and measured.meter:
            arithmetic = measured.arithmetic()
            self._share_in_children = arithmetic.compilable / max(arithmetic.total, 1)
            has_much_of_its_own = measured.meter.own > SHARE_WORTH_CAPTURING * arithmetic.total
            if reason_for_dynamo and has_much_of_its_own and not self._dynamo_has_lost:
                self._switch(to_dynamo=True)
        return answer

    def _run_through_dynamo(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        session, gauge = self._session, self._dynamo_gauge
        self._dynamo = self._dynamo or DynamoDispatch(session, self._name, self._make_dispatcher, self._model)
        answer = gauge.run(self._dynamo.run, (args, kwargs), {}, meters=gauge.is_due(session.divisions))
        if not self._dynamo.has_graphs and self._children.has_parts():
            self._dynamo_has_lost = True
            self._switch(to_dynamo=False)
        elif not self._dynamo.has_graphs:
            session.answer_eagerly(f"{reason}, and Dynamo finds no graph around that", self._name)
        elif measured := gauge.settle(session.divisions):
            session.is_review_due = True
            arithmetic = measured.arithmetic()
            share = arithmetic.compilable / max(arithmetic.total, 1)
            to_beat = 1 - SHARE_WORTH_CAPTURING if self._share_in_children is None else self._share_in_children
            if share < to_beat and self._children.has_parts():
                self._dynamo_has_lost = self._share_in_children is not None
                self._switch(to_dynamo=False)
        return answer

    def _switch(self, to_dynamo: bool) -> None:
        self._prefers_dynamo = to_dynamo
        self._session.divisions += 1
