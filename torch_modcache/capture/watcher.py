"""Watches a trace, through the profiling hook."""

import os
from types import FrameType
from typing import Any, NoReturn

import torch

from torch_modcache import internals
from torch_modcache.capture.effects import effect_of
from torch_modcache.capture.writes import Writes
from torch_modcache.errors import CaptureError, NeedsInterpreter, NeedsPython
from torch_modcache.guards.code import is_library
from torch_modcache.guards.watcher import MACHINERY, Watcher
from torch_modcache.packages import Packages
from torch_modcache.symbolic.traced import Scope

_UNTRACEABLE = {
    id(torch.SymInt.__repr__.__code__): "turns a size into text",
    id(torch.SymFloat.__repr__.__code__): "turns a size into text",
    id(type(os.environ).__iter__.__code__): "reads the whole environment",
    id(type(os.environ).copy.__code__): "reads the whole environment",
}


class Refusal(BaseException):
    """Ends a trace. Not an Exception, so that a forward's own handlers let it through."""


class TraceWatcher(Watcher):
    """Watches a trace: also follows module calls, and stops forward before it can repeat an outside effect."""

    _skipped = Packages(*MACHINERY)
    _watches_a_trace = True

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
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
        if self._skipping is not None and frame is not self._skipping:  # most events
            return
        if self._skipping is None:
            if event == "return":
                self.writes.note_return(frame)
            if event == "c_call":
                self.writes.note_c_call(argument)
                is_custom = (
                    isinstance(argument.__self__, type(torch.autograd.Function)) and argument.__name__ == "apply"
                )
                # Torch 2.11's checkpoint has one that only holds its inputs.
                is_custom = is_custom and getattr(argument.__self__, "__name__", "") != internals.CHECKPOINT_INPUTS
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
        if function := self.questions.unwatchable:
            self.refuse(f"forward uses a setting or state that no guard can watch ({function})", NeedsInterpreter)
