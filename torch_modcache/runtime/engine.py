"""Answers each call of one module: from a plan where one holds, and else from the module itself."""

import contextlib
import threading
from collections import Counter
from functools import partial
from typing import Any

import torch

from torch_modcache.capture import watcher
from torch_modcache.capture.call import Call
from torch_modcache.capture.capture import Observation, observe
from torch_modcache.capture.changes import apply_changes
from torch_modcache.capture.dynamic import foreseen
from torch_modcache.capture.dynamo import Fragment
from torch_modcache.capture.structure import Outline
from torch_modcache.devices.health import epoch
from torch_modcache.errors import (
    CaptureError,
    Disturbed,
    NeedsInterpreter,
    NeedsPython,
    NoDeviceError,
    failures_contained,
)
from torch_modcache.plan.plan import Layouts
from torch_modcache.runtime.binding import Binding
from torch_modcache.runtime.context import Context
from torch_modcache.runtime.detour import Answer, Detour, Serve
from torch_modcache.runtime.fragments import Fragments
from torch_modcache.runtime.placement import require_a_device
from torch_modcache.runtime.planner import Planner
from torch_modcache.runtime.program import InputRefused, Program
from torch_modcache.runtime.training import program_for
from torch_modcache.runtime.variant import Refused, Variant
from torch_modcache.runtime.verify import EagerRefuses, check_call

MOST_PLANS = 16
_FIRST_PAUSE = 32


class Engine:
    def __init__(
        self,
        model: torch.nn.Module,
        context: Context,
        name: str = "",
        label: str = "",
        fragment: Fragment | None = None,
    ) -> None:
        """`name` is the module's in the wrapped model. A graph of Dynamo's has a `label` too, for the report."""
        self.model, self.context, self._name = model, context, name
        self._label, self._fragment = label or name, fragment
        self._variants: dict[Any, Variant] = {}
        self._counters: dict[Outline, list[int]] = {}  # the leaves of the arguments that forward counts up
        self._misses: Counter[Any] = Counter()
        self._passed_over: Counter[Any] = Counter()
        self._detour = Detour(model, lambda child, path: Engine(child, context, f"{name}.{path}".lstrip(".")).answer)
        self._fragments: Fragments | None = None
        # Held from the observed call to the end of its trace, so that no other call's writes are taken for the trace's.
        self._lock = threading.RLock()

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if watcher.state.watching:
            return self.model.forward(*args, **kwargs), False
        try:
            call = Call(args, kwargs, self.model.training)
        except CaptureError as error:
            reason, parts_may_be_graphs = str(error), isinstance(error, NeedsInterpreter)
        else:
            if self._fragment:
                call.treat_as_sizes(list(self._fragment.sizes))
            elif self._counters and (counters := self._counters.get(call.parts.outline)):
                call.treat_as_sizes(counters)
            variant = self._variants.get(call.signature)
            if variant and (known := variant.programs.get(call.layouts)):
                binding, program = known
                if (live := binding.live) and live[0].hold():
                    return self._run(binding, program, call, live[1])
            return self._answer_slowly(variant, call)
        if parts_may_be_graphs and self._detour.has_parts():
            self.context.journal.note("eager", f"{reason}, so only the modules below are compiled", self._label or None)
            return self._go_round(self._detour.run, args, kwargs)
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
            if hooked := self.hooked_modules():
                reason = "a hook runs here, so only the modules around it are compiled"
                self.context.journal.note("eager", reason, hooked[0])
                return self._go_round(self._detour.run, call.args, call.kwargs)
            with self._lock:
                variant = self._variants.get(call.signature)
                found = variant and self._recover(variant, call)
                refused = None if found else self._obstacle(variant, call)
                if not found and refused is None:
                    return self._learn(call), False
            if refused and refused.way_round:
                return self._go_round(refused.way_round, call.args, call.kwargs)
            if refused:
                return self._refuse(refused.reason, call.args, call.kwargs)
        assert variant and found
        binding, sizes = found
        program = program_for(binding.router, sizes)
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

    def _obstacle(self, variant: Variant | None, call: Call) -> Refused | None:
        if variant and variant.refused and variant.refused.stands():
            return variant.refused
        kind = _kind_of(call)
        if (excess := self._misses[kind] - MOST_PLANS) >= 0:
            # What varied may settle, so try again after ever longer pauses.
            self._passed_over[kind] += 1
            if self._passed_over[kind] > _FIRST_PAUSE << excess:
                return None
            reason = f"{MOST_PLANS} calls of this kind have each needed another plan; pass values that vary as tensors"
            return Refused(reason, None, 0, None)
        return None

    def _learn(self, call: Call) -> Any:
        """Answers eagerly, and from what that shows finds or makes a plan for next time."""
        context = self.context
        require_a_device(context.options)
        seen = observe(self.model, call)
        ahead = self._fragment.foreseen(call) if self._fragment else self._look_ahead(call) if seen.outcome[1] else []
        self._misses[_kind_of(call)] += 1
        for other in self._variants.values():
            other.release_stale()
        variant = self._variants.setdefault(call.signature, Variant(call))
        planner = Planner(self.model, self._name, call, seen, context)
        try:
            binding = planner.bind([*variant.earlier, *ahead] if variant.sizes_may_vary else None)
            with failures_contained("laying the plan out"):
                program = program_for(binding.router, binding.router.plan.sizes_for(call.layouts) or {})
        except Disturbed:
            context.journal.note("eager", "another thread changed the model during its trace", self._label or None)
            return seen.outcome[0]
        except CaptureError as error:
            way_round = self._way_round(error, seen)
            variant.refuse(str(error), planner.guards, way_round)
            if way_round:
                context.detours += 1
                context.journal.note("eager", f"{error}, so only the code around that is compiled", self._label or None)
            else:
                context.answer_eagerly(str(error), self._label)
            return seen.outcome[0]
        self._detour.forget()
        variant.refused = None
        variant.earlier.append(call.layouts)
        variant.bindings.append(binding)
        context.journal.note("eager", "the first call of its kind runs eagerly, to find its plan", self._label or None)
        variant.remember(call, binding, program)
        self._mark_used(binding, program)
        if live := binding.live:
            context.open_contest(binding, program, call.tensors)
            context.prepare(binding, program, live[1])
            context.advance_contests()
        return seen.outcome[0]

    def _look_ahead(self, call: Call) -> list[Layouts]:
        """Forward has changed what it was given. If that is a cache which grows, one plan should serve every length."""
        try:
            after = Call(call.args, call.kwargs, self.model.training)
        except CaptureError:
            return []
        outline = call.parts.outline
        if after.parts.outline != outline:
            return []
        pairs = enumerate(zip(call.parts.leaves, after.parts.leaves, strict=True))
        if counted := {n for n, (old, new) in pairs if type(old) is type(new) is int and old != new}:
            self._counters[outline] = sorted({*counted, *self._counters.get(outline, ())})
            call.treat_as_sizes(self._counters[outline])
        after.treat_as_sizes(call.counters)
        return foreseen(call.layouts, after.layouts) if after.kinds == call.kinds else []

    def _way_round(self, error: CaptureError, seen: Observation) -> Serve | None:
        # Torch's own attention modules give other values at padding once Dynamo has them.
        leaves_fast_path = seen.stream is None and not torch.is_grad_enabled()
        if not isinstance(error, NeedsPython) or self._fragment or leaves_fast_path:
            return None
        if isinstance(error, NeedsInterpreter):
            return self._detour.run if self._detour.has_parts() else None
        self._fragments = self._fragments or Fragments(self.context, self._name, self.model)
        return partial(self._fragments.run, str(error))

    def _go_round(self, serve: Serve, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if not self._label and not self.context.generating:
            self.context.last_used = {}
        return serve(args, kwargs)

    def _run(self, binding: Binding, program: Program, call: Call, state: list[Any]) -> Answer:
        if binding.pending_check and not self._passes_check(binding, call):
            return self._plain(call)
        self._mark_used(binding, program)
        if self.context.contests:
            self.context.advance_contests()
        itinerary = program.itinerary
        if itinerary.epoch != epoch.value:
            trains = bool(program.router.plan.training) and self.model.training
            itinerary = self.context.prepare(binding, program, state, trains)
        elif itinerary.failures:
            self.context.announce_failures(itinerary)
        if not itinerary.useful:
            if itinerary.awaited:
                self.context.journal.note("eager", "code is still compiling")
            return self._plain(call)
        try:
            if self.context.options.check:
                check_call(self.model, binding, program, call, state)
                itinerary = program.itinerary
            values, ran_code = binding.compute(program, itinerary, call, state)
        except CaptureError as error:
            reason = str(error)
        except InputRefused:
            reason = None
        else:
            if program.itinerary is not itinerary:  # something failed on the way, so ask for its new code
                with contextlib.suppress(NoDeviceError):  # this call has its answer
                    self.context.prepare(binding, program, state)
            return apply_changes(binding.outcome(program, values, call.parts.containers)), ran_code
        # Outside the handlers, so that a user's error arrives as the plain model raises it, with nothing chained.
        return self._refuse(reason, call.args, call.kwargs) if reason else self._plain(call)

    def _passes_check(self, binding: Binding, call: Call) -> bool:
        """Makes the comparison with the plain model that was put off, and drops a plan that fails it."""
        with self._lock:
            variant, live = self._variants[call.signature], binding.live
            if not (binding.pending_check and live):
                return live is not None
            try:
                binding.pending_check(binding, call)
            except EagerRefuses:  # the input is at fault, so the next call must serve
                return False
            except CaptureError as error:
                reason = str(error)
            else:
                binding.pending_check = None
                return True
            variant.drop(binding)
            if not live[0].hold():  # another thread has changed the model meanwhile
                return False
            if binding.router.plan.examples:
                variant.sizes_may_vary = False
                self.context.journal.note("miss", f"sizes stay fixed, because with dynamic ones {reason}")
            else:
                variant.refuse(reason, live[0], None)
                self.context.answer_eagerly(reason, self._label)
            return False

    def _mark_used(self, binding: Binding, program: Program) -> None:
        if self._label or self.context.generating:
            self.context.last_used[self._label] = binding, program
        else:
            self.context.last_used = {"": (binding, program)}

    def _refuse(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        self.context.answer_eagerly(reason, self._label)
        return self.model.forward(*args, **kwargs), False

    def _plain(self, call: Call) -> Answer:
        return self.model.forward(*call.args, **call.kwargs), False


def _kind_of(call: Call) -> Any:
    return call.kinds, call.modes, call.signature[-1]
