"""Notes which Python code a call runs, through the profiling hook. Debuggers and coverage use the other hook."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch

from torch_modcache import internals
from torch_modcache.capture.code import is_library
from torch_modcache.capture.effects import effect_of
from torch_modcache.capture.writes import Writes
from torch_modcache.errors import CaptureError, NeedsInterpreter, NeedsPython
from torch_modcache.patches import attribute_replaced
from torch_modcache.plan.traced import Scope

# What happens below these is not the model's doing.
_MACHINERY = ("importlib._bootstrap", "_frozen_importlib", "sympy", "torch.fx.experimental", "torch._subclasses")
# A custom operator's body runs on every call of a plan too, so it needs no guard.
_OPERATOR_BODIES = ("torch._ops", "torch._library")
_ENVIRONMENT_READ = type(os.environ).__getitem__.__code__
_UNTRACEABLE = {
    id(torch.SymInt.__repr__.__code__): "turns a size into text",
    id(torch.SymFloat.__repr__.__code__): "turns a size into text",
    id(type(os.environ).__iter__.__code__): "reads the whole environment",
    id(type(os.environ).copy.__code__): "reads the whole environment",
}


class _State(threading.local):
    watching = False
    tracing: "TraceWatcher | None" = None


# A wrapped module inside a model that is being watched must run as the plain one.
state = _State()


@contextmanager
def running_plainly() -> Iterator[None]:
    with attribute_replaced(state, "watching", True):
        yield


class Refusal(BaseException):
    """Ends a trace. Not an Exception, so that a forward's own handlers let it through."""


class Watcher:
    """Watches the eager call."""

    _skipped: tuple[str, ...] = _MACHINERY + _OPERATOR_BODIES

    def __init__(self) -> None:
        self.ran: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # by id, since hashing code is slow
        self.environment: set[str] = set()
        self.computed_names: set[str] = set()  # those that `getattr` and `hasattr` were given
        self._skipping: FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        state.watching, state.tracing = True, self if isinstance(self, TraceWatcher) else None
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if hasattr(previous, "enable"):  # cProfile hooks in from C
                previous.enable()
            state.watching, state.tracing = False, None
            self._skipping = None

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._skipping is not None:
            if frame is self._skipping and event == "return":
                self._skipping = None
        elif event == "call":
            code = frame.f_code
            if id(code) in self.ran:
                return
            if code is _ENVIRONMENT_READ:
                self.environment.add(frame.f_locals["key"])
            elif str(frame.f_globals.get("__name__")).startswith(self._skipped):
                self._skipping = frame
            else:
                self.ran[id(code)] = (code, frame.f_globals)


class TraceWatcher(Watcher):
    """Watches a trace: also follows module calls, and stops forward before it can repeat an outside effect."""

    _skipped = _MACHINERY

    def __init__(self, model: torch.nn.Module, eager: Watcher) -> None:
        super().__init__()
        self.fused_attention = id(torch.nn.functional.multi_head_attention_forward.__code__) not in eager.ran
        self.scope: Scope = ()
        self.region = 0  # tells checkpoints apart; 0 outside them
        self.in_custom_operator = False  # that was called with gradients on
        self.refusal: CaptureError | None = None
        self.writes = Writes()
        self._has_gradients = torch.is_grad_enabled()
        self._names = {id(module): name for name, module in model.named_modules()}
        self._calls = 0

    def refuse(self, reason: str, kind: type[CaptureError] = NeedsPython) -> NoReturn:
        self.refusal = self.refusal or kind(reason)
        raise Refusal

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._skipping is None:
            if event == "return":
                self.writes.note_return(frame)
            if event == "c_call":
                self.writes.note_c_call(argument)
                is_custom = (
                    isinstance(argument.__self__, type(torch.autograd.Function)) and argument.__name__ == "apply"
                )
                # Torch 2.11's checkpoint has one that only holds its inputs.
                is_custom = is_custom and getattr(argument.__self__, "__name__", "") != "_NoopSaveInputs"
                if is_custom and self._has_gradients and not self.in_custom_operator:
                    self.refuse("forward uses an autograd.Function, whose backward is Python", NeedsInterpreter)
                if effect := effect_of(argument, not is_library(frame.f_globals.get("__name__"))):
                    self.refuse(f"forward {effect}", NeedsInterpreter)
            elif event == "call" and (reason := _UNTRACEABLE.get(id(frame.f_code))):
                self.refuse(f"forward {reason}")
            elif frame.f_code is internals.module_call.__code__:
                if event == "call":
                    module = frame.f_locals["self"]
                    if self._names.get(id(module)) == "":  # its hooks are not guarded
                        self.refuse("forward calls the model itself")
                    self._calls += 1
                    self.scope += ((self._names.get(id(module), type(module).__name__), self._calls),)
                elif event == "return":
                    self.scope = self.scope[:-1]
        super()._event(frame, event, argument)
