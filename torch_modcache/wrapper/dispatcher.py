"""Answers each call of one module: from a plan where one holds, and else from the module itself."""

import contextlib
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache.capture.dynamic import foreseen
from torch_modcache.capture.dynamo import DynamoGraph
from torch_modcache.concurrency import new_lock
from torch_modcache.devices.health import epoch
from torch_modcache.errors import (
    CaptureError,
    Disturbed,
    NeedsInterpreter,
    NeedsPython,
    NoDeviceError,
    failures_contained,
)
from torch_modcache.executor.faults import InputRefused
from torch_modcache.forking import fork_delayed
from torch_modcache.guards import watcher
from torch_modcache.guards.call import Call
from torch_modcache.guards.changes import apply_changes, changes_in, result_of
from torch_modcache.guards.observation import Observation, observe
from torch_modcache.guards.structure import Outline
from torch_modcache.interrupts import interrupts_deferred
from torch_modcache.plan.plan import Layouts
from torch_modcache.reporting.journal import Answer, EventKind
from torch_modcache.wrapper.binding import Binding
from torch_modcache.wrapper.bindings import Bindings, BoundPlan, Refused
from torch_modcache.wrapper.children import ChildDispatch, Serve
from torch_modcache.wrapper.dynamo import DynamoDispatch
from torch_modcache.wrapper.placement import require_a_device
from torch_modcache.wrapper.planner import Planner
from torch_modcache.wrapper.session import Session
from torch_modcache.wrapper.uses import Use
from torch_modcache.wrapper.verify import EagerRefuses, check_call

MOST_PLANS = 16
_FIRST_PAUSE = 32


class HeldPlan(NamedTuple):
    bindings: Bindings
    binding: Binding
    state: list[torch.Tensor]


class _Learned(NamedTuple):
    result: Any
    bound: BoundPlan | None


class Dispatcher:
    def __init__(
        self,
        model: torch.nn.Module,
        session: Session,
        name: str = "",
        label: str = "",
        dynamo_graph: DynamoGraph | None = None,
    ) -> None:
        """`name` is the module's in the wrapped model. A graph of Dynamo's has a `label` too, for the report."""
        self.model, self.session, self._name = model, session, name
        self._label, self._dynamo_graph = label or name, dynamo_graph
        self._bindings: dict[Any, Bindings] = {}  # by the signature of a call
        self._counters: dict[Outline, list[int]] = {}  # the leaves of the arguments that forward counts up
        self._misses: Counter[Any] = Counter()
        self._passed_over: Counter[Any] = Counter()
        self._children = ChildDispatch(model, partial(_serve_child, session, name))
        self._dynamo: DynamoDispatch | None = None
        # Held from the observed call to the end of its trace, so that no other call's writes are taken for the trace's.
        self._lock = new_lock()

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if watcher.state.watching:
            return self._plain(args, kwargs)
        try:
            call = Call(args, kwargs, self.model.training)
        except CaptureError as error:
            reason, children_may_be_graphs = str(error), isinstance(error, NeedsInterpreter)
        else:
            if self._dynamo_graph:
                call.treat_as_sizes(list(self._dynamo_graph.sizes))
            elif self._counters and (counters := self._counters.get(call.parts.outline)):
                call.treat_as_sizes(counters)
            bindings = self._bindings.get(call.signature)
            bound = bindings and bindings.sized_plans.get(call.layouts)
            if bound and (live := bound.binding.live) and live.guards.hold():
                return self._run(bound, call, live.state)
            return self._answer_miss(bindings, call)
        if children_may_be_graphs and self._children.has_parts():
            self._note_eager(f"{reason}, so only the modules below are compiled")
            return self._divide(self._children.run, args, kwargs)
        return self._refuse(reason, args, kwargs)

    def hooked_modules(self) -> list[str]:
        return self._children.hooked_modules()

    def current_plans(self) -> list[HeldPlan]:
        """Those that hold for the model as it is now."""
        with self._lock:
            for bindings in self._bindings.values():
                bindings.reattach(self.model)
            pairs = [(bindings, binding) for bindings in self._bindings.values() for binding in bindings.all]
            return [HeldPlan(bindings, binding, live.state) for bindings, binding in pairs if (live := binding.live)]

    def _answer_miss(self, bindings: Bindings | None, call: Call) -> Answer:
        if bindings and (bound := bindings.covering(call)):
            return self._run_if_live(bound, call)
        if hooked := self.hooked_modules():
            reason = "a hook runs here, so only the modules around it are compiled"
            self.session.journal.note(EventKind.EAGER, reason, hooked[0])
            return self._divide(self._children.run, call.args, call.kwargs)
        with self._lock:
            bindings = self._bindings.get(call.signature)
            outcome = (
                (bindings and self._recover(bindings, call)) or self._obstacle(bindings, call) or self._learn(call)
            )
        if isinstance(outcome, BoundPlan):
            return self._run_if_live(outcome, call)
        if isinstance(outcome, Refused):
            if outcome.divided:
                return self._divide(outcome.divided, call.args, call.kwargs)
            return self._refuse(outcome.reason, call.args, call.kwargs)
        if outcome.bound:
            self._ask_for_code(outcome.bound, call)
        return Answer(outcome.result, ran_code=False)

    def _recover(self, bindings: Bindings, call: Call) -> BoundPlan | None:
        if bound := bindings.covering(call):  # another thread has just made it
            return bound
        for other in self._bindings.values():
            other.release_stale()
        try:
            bindings.reattach(self.model, call.layouts)
        except CaptureError:
            return None  # the observed call will meet it again, and report it
        return bindings.covering(call)

    def _obstacle(self, bindings: Bindings | None, call: Call) -> Refused | None:
        if bindings and bindings.refused and bindings.refused.stands():
            return bindings.refused
        kind = _kind_of(call)
        if (excess := self._misses[kind] - MOST_PLANS) >= 0:
            # What varied may settle, so try again after ever longer pauses.
            self._passed_over[kind] += 1
            if self._passed_over[kind] > _FIRST_PAUSE << excess:
                return None
            reason = f"{MOST_PLANS} calls of this kind have each needed another plan; pass values that vary as tensors"
            return Refused(reason, None, 0, None)
        return None

    def _learn(self, call: Call) -> _Learned:
        """Answers eagerly, and from what that shows finds or makes a plan for next time."""
        require_a_device(self.session.options)
        seen = observe(self.model, call)
        with fork_delayed(), interrupts_deferred():
            return _Learned(result_of(seen.outcome), self._plan(call, seen))

    def _plan(self, call: Call, seen: Observation) -> BoundPlan | None:
        if self._dynamo_graph:
            ahead = self._dynamo_graph.foreseen(call)
        else:
            ahead = self._look_ahead(call) if changes_in(seen.outcome) else []
        self._misses[_kind_of(call)] += 1
        for other in self._bindings.values():
            other.release_stale()
        bindings = self._bindings.setdefault(call.signature, Bindings(call))
        planner = Planner(self.model, self._name, call, seen, self.session)
        try:
            binding = planner.bind([*bindings.earlier, *ahead] if bindings.sizes_may_vary else None)
            with failures_contained("laying the plan out"):
                bound = bindings.remember(call, binding, binding.router.plan.sizes_for(call.layouts) or {})
        except Disturbed:
            self._note_eager("another thread changed the model during its trace")
            return None
        except CaptureError as error:
            divided = self._division_for(error, seen)
            bindings.refuse(str(error), planner.guards, divided)
            if divided:
                self.session.divisions += 1
                self._note_eager(f"{error}, so only the code around that is compiled")
            else:
                self.session.answer_eagerly(str(error), self._label)
            return None
        self._children.forget()
        bindings.refused = None
        bindings.earlier.append(call.layouts)
        bindings.all.append(binding)
        self._note_eager("the first call of its kind runs eagerly, to find its plan")
        return bound

    def _ask_for_code(self, bound: BoundPlan, call: Call) -> None:
        session, use = self.session, Use(*bound)
        session.uses.mark(self._label, use)
        if live := bound.binding.live:
            session.autotuning.start(use, call.tensors)
            session.prepare(use, live.state)
            session.autotuning.advance_unless_busy()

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

    def _division_for(self, error: CaptureError, seen: Observation) -> Serve | None:
        """How parts of a forward that is not one graph can still be compiled."""
        # Torch's own attention modules give other values at padding once Dynamo has them.
        leaves_fast_path = seen.stream is None and not torch.is_grad_enabled()
        if not isinstance(error, NeedsPython) or self._dynamo_graph or leaves_fast_path:
            return None
        if isinstance(error, NeedsInterpreter):
            return self._children.run if self._children.has_parts() else None
        self._dynamo = self._dynamo or DynamoDispatch(self.session, self._name, Dispatcher, self.model)
        return partial(self._dynamo.run, str(error))

    def _divide(self, serve: Serve, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        if not self._label:
            self.session.uses.start_divided_call()
        return serve(args, kwargs)

    def _run_if_live(self, bound: BoundPlan, call: Call) -> Answer:
        live = bound.binding.live
        return self._run(bound, call, live.state) if live else self._plain(call.args, call.kwargs)

    def _run(self, bound: BoundPlan, call: Call, state: list[torch.Tensor]) -> Answer:
        (binding, sized), session = bound, self.session
        if binding.pending_check and not self._passes_check(binding, call):
            return self._plain(call.args, call.kwargs)
        session.uses.mark(self._label, use := Use(binding, sized))
        if session.autotuning.under_way:
            session.autotuning.advance_unless_busy()
        schedule = sized.schedule
        if schedule.epoch != epoch.value:
            schedule = session.prepare(use, state, trains=bool(sized.plan.training) and self.model.training)
        elif schedule.failures:
            session.announce_failures(schedule)
        if not schedule.is_useful:
            if schedule.awaited:
                session.journal.note(EventKind.EAGER, "code is still compiling")
            return self._plain(call.args, call.kwargs)
        try:
            if session.options.check:
                check_call(self.model, binding, sized, call, state)
                schedule = sized.schedule
            run = binding.compute(sized, schedule, call, state)
        except CaptureError as error:
            reason = str(error)
        except InputRefused:
            reason = None
        else:
            if run.failures:  # so ask for the code of the new routes
                with contextlib.suppress(NoDeviceError):  # this call has its answer
                    session.prepare(use, state)
            return Answer(apply_changes(binding.outcome(sized, run.values, call.parts.containers)), run.ran_code)
        # Outside the handlers, so that a user's error arrives as the plain model raises it, with nothing chained.
        return self._refuse(reason, call.args, call.kwargs) if reason else self._plain(call.args, call.kwargs)

    def _passes_check(self, binding: Binding, call: Call) -> bool:
        """Makes the comparison with the plain model that was put off, and drops a plan that fails it."""
        with self._lock:
            bindings, live = self._bindings[call.signature], binding.live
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
            bindings.drop(binding)
            if not live.guards.hold():  # another thread has changed the model meanwhile
                return False
            if binding.router.plan.examples:
                bindings.sizes_may_vary = False
                self.session.journal.note(EventKind.MISS, f"sizes stay fixed, because with dynamic ones {reason}")
            else:
                bindings.refuse(reason, live.guards, None)
                self.session.answer_eagerly(reason, self._label)
            return False

    def _note_eager(self, reason: str) -> None:
        self.session.journal.note(EventKind.EAGER, reason, self._label or None)

    def _refuse(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        self.session.answer_eagerly(reason, self._label)
        return self._plain(args, kwargs)

    def _plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        return Answer(self.model.forward(*args, **kwargs), ran_code=False)


def _serve_child(session: Session, parent_name: str, child: torch.nn.Module, path: str) -> Serve:
    return Dispatcher(child, session, f"{parent_name}.{path}".lstrip(".")).answer


def _kind_of(call: Call) -> Any:
    return call.kinds, call.modes, call.training
