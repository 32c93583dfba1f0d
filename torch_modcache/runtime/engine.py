"""Answers each call of one module: from a plan where one holds, and else from the module itself."""

import contextlib
import threading
from collections import Counter
from typing import Any

import torch

from torch_modcache.capture import watcher
from torch_modcache.capture.call import Call
from torch_modcache.capture.capture import observe
from torch_modcache.devices.health import epoch
from torch_modcache.errors import CaptureError, NoDeviceError
from torch_modcache.runtime.binding import Binding
from torch_modcache.runtime.context import Context
from torch_modcache.runtime.hooks import HookDetour
from torch_modcache.runtime.placement import require_a_device
from torch_modcache.runtime.planner import Planner
from torch_modcache.runtime.program import InputRefused, Program
from torch_modcache.runtime.variant import Variant

MOST_PLANS = 16
_FIRST_PAUSE = 32
_NEEDS_GRADIENTS = "the call needs gradients; for inference use torch.no_grad() or torch.inference_mode()"

# A call's result, and whether compiled code made it.
Answer = tuple[Any, bool]


class Engine:
    def __init__(self, model: torch.nn.Module, context: Context, name: str = "") -> None:
        self.model, self.context, self._name = model, context, name
        self._variants: dict[Any, Variant] = {}
        self._misses: Counter[Any] = Counter()
        self._passed_over: Counter[Any] = Counter()
        self._detour = HookDetour(model, lambda child, path: Engine(child, context, path).answer)
        # Held from the observed call to the end of its trace, so that no other call's writes are taken for the trace's.
        self._lock = threading.RLock()

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if watcher.state.watching:
            return self.model.forward(*args, **kwargs), False
        try:
            call = Call(args, kwargs, self.model.training)
        except CaptureError as error:
            reason = str(error)
        else:
            variant = self._variants.get(call.signature)
            if variant and (known := variant.programs.get(call.layouts)):
                binding, program = known
                if (live := binding.live) and live[0].hold():
                    return self._run(binding, program, call, live[1])
            return self._answer_slowly(variant, call)
        return self._refuse(reason, args, kwargs)

    def hooked_modules(self) -> list[str]:
        return self._detour.hooked_modules()

    def current_plans(self) -> list[tuple[Variant, Binding, list[torch.Tensor]]]:
        """Those that hold for the model as it is now, each with its weights."""
        with self._lock:
            for variant in self._variants.values():
                variant.reattach(self.model)
            pairs = [(variant, binding) for variant in self._variants.values() for binding in variant.bindings]
            return [(variant, binding, live[1]) for variant, binding in pairs if (live := binding.live)]

    def _answer_slowly(self, variant: Variant | None, call: Call) -> Answer:
        found = variant and variant.covering(call)
        if not found:
            if torch.is_grad_enabled() and _any_needs_gradient(call.tensors, self.model):
                self.context.warn_eager(_NEEDS_GRADIENTS, self._name)
                return self._plain(call)
            if hooked := self.hooked_modules():
                self.context.journal.note(
                    "eager", "a hook runs here, so only the modules around it are compiled", hooked[0]
                )
                self.context.last_used = {}
                return self._detour.run(call.args, call.kwargs)
            with self._lock:
                variant = self._variants.get(call.signature)
                found = variant and self._recover(variant, call)
                reason = None if found else self._obstacle(variant, call)
                if not found and reason is None:
                    return self._learn(call), False
            if reason is not None:
                return self._refuse(reason, call.args, call.kwargs)
        assert variant and found
        binding, sizes = found
        program = Program(binding.router, sizes)
        variant.remember(call, binding, program)
        live = binding.live
        return self._run(binding, program, call, live[1]) if live else self._plain(call)

    def _recover(self, variant: Variant, call: Call) -> tuple[Binding, dict[str, int]] | None:
        if found := variant.covering(call):  # another thread has just made it
            return found
        for other in self._variants.values():
            other.release_stale()
        try:
            variant.reattach(self.model, call.layouts)
        except CaptureError:
            return None  # the observed call will meet it again, and report it
        return variant.covering(call)

    def _obstacle(self, variant: Variant | None, call: Call) -> str | None:
        if variant and variant.refused and variant.refused.stands():
            return variant.refused.reason
        kind = _kind_of(call)
        if (excess := self._misses[kind] - MOST_PLANS) >= 0:
            # What varied may settle, so try again after ever longer pauses.
            self._passed_over[kind] += 1
            if self._passed_over[kind] > _FIRST_PAUSE << excess:
                return None
            return f"{MOST_PLANS} calls of this kind have each needed another plan; pass values that vary as tensors"
        return None

    def _learn(self, call: Call) -> Any:
        """Answers eagerly, and from what that shows finds or makes a plan for next time."""
        context = self.context
        require_a_device(context.options)
        seen = observe(self.model, call)
        self._misses[_kind_of(call)] += 1
        for other in self._variants.values():
            other.release_stale()
        variant = self._variants.setdefault(call.signature, Variant(call))
        planner = Planner(self.model, self._name, call, seen, context)
        try:
            binding = planner.bind(variant.earlier)
        except CaptureError as error:
            variant.refuse(str(error), planner.guards)
            if context.options.strict:
                raise
            context.warn_eager(str(error), self._name)
            return seen.result
        variant.refused = None
        variant.earlier.append(call.layouts)
        variant.bindings.append(binding)
        context.journal.note("eager", "the first call of its kind runs eagerly, to find its plan", self._name or None)
        program = Program(binding.router, binding.router.plan.sizes_for(call.layouts) or {})
        variant.remember(call, binding, program)
        self._mark_used(binding, program)
        if live := binding.live:
            context.prepare(binding, program, live[1])
        return seen.result

    def _run(self, binding: Binding, program: Program, call: Call, state: list[Any]) -> Answer:
        self._mark_used(binding, program)
        itinerary = program.itinerary
        if itinerary.epoch != epoch.value:
            itinerary = self.context.prepare(binding, program, state)
        elif itinerary.failures:
            self.context.announce_failures(itinerary)
        if not itinerary.useful:
            if itinerary.awaited:
                self.context.journal.note("eager", "code is still compiling")
            return self._plain(call)
        try:
            values = binding.compute(program, itinerary, call, state)
        except CaptureError as error:
            reason = str(error)
        except InputRefused:
            reason = None
        else:
            if program.itinerary is not itinerary:  # something failed on the way, so ask for its new code
                with contextlib.suppress(NoDeviceError):  # this call has its answer
                    self.context.prepare(binding, program, state)
            return binding.finish(program, values), True
        # Outside the handlers, so that a user's error arrives as the plain model raises it, with nothing chained.
        return self._refuse(reason, call.args, call.kwargs) if reason else self._plain(call)

    def _mark_used(self, binding: Binding, program: Program) -> None:
        if self._name:
            self.context.last_used[self._name] = binding, program
        else:
            self.context.last_used = {"": (binding, program)}

    def _refuse(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if self.context.options.strict:
            raise CaptureError(reason)
        self.context.warn_eager(reason, self._name)
        return self.model.forward(*args, **kwargs), False

    def _plain(self, call: Call) -> Answer:
        return self.model.forward(*call.args, **call.kwargs), False


def _kind_of(call: Call) -> Any:
    return call.kinds, call.modes, call.signature[-1]


def _any_needs_gradient(inputs: list[torch.Tensor], model: torch.nn.Module) -> bool:
    return any(tensor.requires_grad for tensor in inputs) or any(weight.requires_grad for weight in model.parameters())
