"""Deals with the calls of one module that no plan covers, and keeps the plans that come of them."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache.capture.dynamic import generalize, may_cover
from torch_modcache.capture.dynamo import DynamoGraph
from torch_modcache.errors import CaptureError, Disturbed, NotCached, StateChanges, failures_contained, summarize
from torch_modcache.guards.call import Call
from torch_modcache.guards.changes import changes_in, result_of
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.observation import Observation, observe
from torch_modcache.partial.division import Division
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.plan.plan import Layouts
from torch_modcache.planning import background, tracing_process
from torch_modcache.planning.binding import Binding
from torch_modcache.planning.bindings import Bindings, BoundPlan, Refused
from torch_modcache.planning.eager_watch import EagerWatch
from torch_modcache.planning.numbers import VaryingNumbers, with_other_numbers
from torch_modcache.planning.placement import require_a_device
from torch_modcache.planning.plan_limit import PlanLimit
from torch_modcache.planning.planner import Findings, Planner
from torch_modcache.planning.verify import EagerRefuses
from torch_modcache.process.concurrency import Task, new_lock
from torch_modcache.process.forking import fork_delayed
from torch_modcache.process.interrupts import imports_uninterrupted, interrupts_deferred
from torch_modcache.reporting.journal import EventKind
from torch_modcache.reporting.subgraph import SubgraphReport
from torch_modcache.reporting.work import UncountedWork
from torch_modcache.session.session import Session
from torch_modcache.session.uses import Use

MOST_PLANS = 16
_PAUSE_FOR_STATE_THAT_FOLLOWS_SIZES = 1024
_MOST_PROCESSES_FOR_PARTS = 2  # one call can miss in every layer, and each fork costs it some time


class HeldPlan(NamedTuple):
    bindings: Bindings
    binding: Binding
    state: list[torch.Tensor]


class Learned(NamedTuple):
    """The call has been answered by the plain model."""

    result: Any
    work: UncountedWork


class Postponed:
    """A plan for the call is on its way, or there is no room to start on one now."""


class _NewPlan(NamedTuple):
    bound: BoundPlan
    inputs: list[torch.Tensor]


@dataclass
class _PendingTrace:
    planner: Planner
    bindings: Bindings
    inputs: list[TensorSpec]  # that the plan will have if all goes well
    work: UncountedWork
    task: Task[Findings]
    progress: background.Progress
    awaits_a_call: bool = False

    def is_for_another_state(self) -> bool:
        return bool(self.planner.guards and not self.planner.guards.hold())


class Learner:
    def __init__(
        self,
        model: torch.nn.Module,
        session: Session,
        name: str,
        label: str,
        division: Division,
        dynamo_graph: DynamoGraph | None,
    ) -> None:
        self._model, self._session, self._name, self._label = model, session, name, label
        self._division, self._dynamo_graph = division, dynamo_graph
        self.bindings: dict[Any, Bindings] = {}  # by the signature of a call
        self.numbers = VaryingNumbers()
        self.watch = EagerWatch(session.journal, label)
        self._limit = PlanLimit(MOST_PLANS)
        self._last_miss = ""
        self._is_awaited = False
        self._pending: list[_PendingTrace] = []
        self._new_plans: list[_NewPlan] = []
        # Held from the observed call to the end of its trace, so that no other call's writes are taken for the trace's.
        self._lock = new_lock()
        session.learners.add(self)

    def resolve(self, call: Call) -> BoundPlan | Refused | Postponed | Learned:
        with self._lock:
            self._adopt_finished()
            bindings = self.bindings.get(call.signature)
            outcome = (
                (bindings and self._recover(bindings, call)) or self._obstacle(bindings, call) or self._learn(call)
            )
        self._ask_for_code()
        return outcome

    def awaited_traces(self) -> list[Future[Any]]:
        """Takes in the traces that have ended, and returns the rest."""
        # A trace that found no room needs another call, which should then start it however many others there are.
        self._is_awaited = any(bindings.waits_for_room for bindings in list(self.bindings.values()))
        if self._pending:
            with self._lock:
                self._adopt_finished(between_calls=True)
            self._ask_for_code()
        return [pending.task for pending in list(self._pending) if not pending.awaits_a_call]

    def rows_of_latest_trace(self) -> list[SubgraphReport]:
        """For the report, if that trace is in the background."""
        return [row for pending in self._pending[-1:] for row in pending.progress.rows(self._label)]

    def current_plans(self) -> list[HeldPlan]:
        """Those that hold for the model as it is now."""
        with self._lock:
            for bindings in self.bindings.values():
                bindings.reattach(self._model)
            pairs = [(bindings, binding) for bindings in self.bindings.values() for binding in bindings.all]
            return [HeldPlan(bindings, binding, live.state) for bindings, binding in pairs if (live := binding.live)]

    @imports_uninterrupted()
    def passes_check(self, binding: Binding, call: Call) -> bool:
        """Makes the comparison with the plain model that was put off, and drops a plan that fails it."""
        with self._lock:
            bindings, live = self.bindings[call.signature], binding.live
            if not (binding.pending_check and live):
                return live is not None
            try:
                binding.pending_check(binding, call)
            except EagerRefuses as error:  # the input may be at fault, so the next call must serve
                self.watch.note_failure(f"its plan cannot be compared with eager, because {error}")
                return False
            except CaptureError as error:
                failure = CaptureError(str(error))
            else:
                binding.pending_check = None
                return True
            bindings.drop(binding)
            if not live.guards.hold():  # another thread has changed the model meanwhile
                return False
            if binding.router.plan.examples:
                bindings.sizes_may_vary = False
                self._session.journal.note(EventKind.MISS, f"sizes stay fixed, because with dynamic ones {failure}")
            else:
                self._refuse(bindings, failure, live.guards, may_use_dynamo=False)
            return False

    def _recover(self, bindings: Bindings, call: Call) -> BoundPlan | None:
        if bound := bindings.covering(call):  # another thread has just made it
            return bound
        stale = [live.guards for binding in bindings.all_for(call.layouts) if (live := binding.live)]
        self._release_stale()
        try:
            bindings.reattach(self._model, call.layouts)
        except CaptureError:
            return None  # the observed call will meet it again, and report it
        if not (bound := bindings.covering(call)) and stale:
            bindings.latest_change = _first_change(stale[-1])
        return bound

    def _obstacle(self, bindings: Bindings | None, call: Call) -> Refused | Postponed | None:
        if bindings and (refused := bindings.refusal_for(call.layouts)):
            return refused
        if bindings and (reason := self._reason_to_postpone(bindings, call)):
            self._note_eager(reason)
            return bindings.refused if bindings.refused and bindings.refused.divided else Postponed()
        if reason := self._limit.reason_to_pass_over(call, self.bindings.values()):
            return Refused(reason, None, 0, self._division.after(CaptureError(reason), may_use_dynamo=False))
        return None

    def _reason_to_postpone(self, bindings: Bindings, call: Call) -> str | None:
        if self._is_being_traced(bindings, call):
            return "its plan is being made in the background"
        if bindings.waits_for_room and self._may_fork(call) and not self._has_room():
            return "its trace has to wait for other work in the background"
        return None

    def _is_being_traced(self, bindings: Bindings, call: Call) -> bool:
        return any(one.bindings is bindings and may_cover(one.inputs, call.layouts) for one in self._pending)

    @imports_uninterrupted()
    def _learn(self, call: Call) -> Learned:
        """Answers eagerly, and from what that shows finds or makes a plan for next time."""
        require_a_device(self._session.options)
        known = self.bindings.get(call.signature)
        held = self._guards_that_hold(known) if known and call.layouts in known.earlier else []
        seen, work = observe(self._model, call), UncountedWork()
        learned = Learned(result_of(seen.outcome), work)
        with interrupts_deferred():
            if known and (changes := [change for guards in held for change in guards.changes()]):
                self._give_up_on_state(
                    known, Planner(self._model, self._name, call, seen, self._session), changes[0].path
                )
            else:
                self._plan(call, seen, work)
        if not self._session.is_warming_up:
            self.watch.note_miss(self._last_miss)
        return learned

    def _guards_that_hold(self, bindings: Bindings) -> list[Guards]:
        guards = [live.guards for binding in bindings.all if (live := binding.live)]
        guards += [one.planner.guards for one in self._pending if one.bindings is bindings and one.planner.guards]
        return [one for one in guards if one.hold()]

    def _give_up_on_state(self, bindings: Bindings, planner: Planner, path: str) -> None:
        """As with a grid that is cached for the latest size. A plan would only serve a size that repeats."""
        for binding in bindings.all:
            bindings.drop(binding)
        self._pending = [one for one in self._pending if one.bindings is not bindings]
        error = planner.located(StateChanges("whenever the sizes change", path))
        self._refuse(bindings, error, None, may_use_dynamo=False, patience=_PAUSE_FOR_STATE_THAT_FOLLOWS_SIZES)

    def _plan(self, call: Call, seen: Observation, work: UncountedWork) -> None:
        session = self._session
        if self._dynamo_graph:
            ahead, fixed = self._dynamo_graph.foreseen(call), call
        else:
            ahead = self.numbers.look_ahead(call) if changes_in(seen.outcome) else []
            fixed = self.numbers.fixed(call)
        self._release_stale()
        planner = Planner(self._model, self._name, fixed, seen, session)
        if self._found_in_cache(planner, work):
            return
        if not self._dynamo_graph:
            widened = self.numbers.widened(call, session.plans.of_same_class(planner.parts), session.options.dynamic)
            if widened.signature != fixed.signature:
                ahead = ahead if widened is call else []
                ahead = [*ahead, with_other_numbers(widened, fixed, fixed.layouts)]
                planner = Planner(self._model, self._name, widened, seen, session)
                if self._found_in_cache(planner, work):
                    return
        with self._refusal_kept(planner):
            self._make_plan(planner, ahead, work)

    def _found_in_cache(self, planner: Planner, work: UncountedWork) -> bool:
        """Whether the cache has settled the matter, with a plan or with a refusal."""
        with self._refusal_kept(planner), fork_delayed():
            if (binding := planner.cached()) is None:
                return False
            self._last_miss = self._what_has_changed(planner.call)
            if not self._session.options.cached_only:
                self._limit.count(planner.call, self._last_miss)
            self._keep(planner, binding, work)
        return True

    def _what_has_changed(self, call: Call) -> str:
        """Since this wrapper's earlier calls. The cache cannot tell, if it has a plan for this one."""
        if bindings := self.bindings.get(call.signature):
            return f"changed: {bindings.latest_change if bindings.all_for(call.layouts) else 'input sizes'}"
        return f"changed: argument values{', such as a function' if any(map(callable, call.parts.leaves)) else ''}"

    def _make_plan(self, planner: Planner, ahead: list[Layouts], work: UncountedWork) -> None:
        session, call, bindings = self._session, planner.call, self._bindings_for(planner.call)
        self._last_miss = planner.explain_miss()
        if session.options.cached_only:
            reason = f"cached_only is set, and the cache has no plan for this call ({self._last_miss})"
            bindings.refuse_sizes(call.layouts, reason)
            session.answer_eagerly(reason, self._label, NotCached)
            return
        if self._is_being_traced(bindings, call):  # which shows only now if one of its ints has become a size
            return
        forks = self._may_fork(call)
        bindings.waits_for_room = forks and not self._has_room()
        if bindings.waits_for_room:
            return
        self._limit.count(call, self._last_miss)
        session.journal.note(EventKind.MISS, self._last_miss)
        if not any(session.plans.of_same_class(planner.parts)):
            background.start_compiler_early(session.options, is_awaited=not forks)
        attempts = planner.attempts([*bindings.earlier, *ahead] if bindings.sizes_may_vary else None)
        if not (forks and self._start_in_background(planner, attempts, work)):
            with fork_delayed():
                self._keep(planner, planner.trace(attempts), work)

    def _may_fork(self, call: Call) -> bool:
        return background.may_trace(self._session, self._model, call)

    def _has_room(self) -> bool:
        takes_turns = self._label and not self._is_awaited
        return tracing_process.has_room(_MOST_PROCESSES_FOR_PARTS if takes_turns else tracing_process.MOST_PROCESSES)

    def _start_in_background(self, planner: Planner, attempts: list[list[Layouts]], work: UncountedWork) -> bool:
        call, bindings = planner.call, self._bindings_for(planner.call)
        planner.prepare_to_adopt()
        progress = background.Progress()
        try:
            trace = partial(planner.trace_for_another_process, attempts)
            task = tracing_process.start(trace, partial(background.store_and_compile, self._session, progress))
        except OSError as error:
            self._stop_forking(error)
            return False
        planner.forget_result()
        self._is_awaited &= any(other.waits_for_room for other in self.bindings.values())
        self._session.journal.traces += 1
        inputs, _ = generalize(call.tensors, attempts[0])
        self._pending.append(_PendingTrace(planner, bindings, inputs, work, task, progress))
        bindings.earlier.append(call.layouts)
        self._note_eager("the first call of its kind runs eagerly, to find its plan")
        return True

    def _adopt_finished(self, between_calls: bool = False) -> None:
        journal = self._session.journal
        for pending in [one for one in self._pending if one.task.done()]:
            # The state may hold only during calls, as where a method turns eval mode on and off again.
            pending.awaits_a_call = between_calls and pending.is_for_another_state()
            if pending.awaits_a_call:
                continue
            self._pending.remove(pending)
            if pending.task.cancelled():  # it was the parent process's
                self._limit.take_back(pending.planner.call)
            elif error := pending.task.exception():
                self._stop_forking(error)
            else:
                findings = pending.task.result()
                journal.traces += findings.traces - 1
                journal.trace_seconds += findings.seconds
                for event in findings.events:
                    journal.note(EventKind(event.kind), event.reason, event.subgraph)
                with imports_uninterrupted(), self._refusal_kept(pending.planner):
                    self._keep(pending.planner, pending.planner.adopt(findings), pending.work, is_first_call=False)

    def _stop_forking(self, error: BaseException) -> None:
        self._session.may_fork = False
        reason = f"a trace in a forked process ended with {summarize(error)}, so calls now wait for their traces"
        self._session.journal.note(EventKind.MISS, reason)

    def _keep(self, planner: Planner, binding: Binding, work: UncountedWork, is_first_call: bool = True) -> None:
        call, bindings = planner.call, self._bindings_for(planner.call)
        with failures_contained("laying the plan out"):
            bound = bindings.remember(call, binding, binding.router.plan.sizes_for(call.layouts) or {})
        self._division.forget()
        bindings.refused, bindings.waits_for_room = None, False
        bindings.sizes_may_vary &= planner.sizes_may_vary
        bindings.all.append(binding)
        work.plan = bound.sized
        self._new_plans.append(_NewPlan(bound, call.tensors))
        if is_first_call:
            bindings.earlier.append(call.layouts)
            self._note_eager("the first call of its kind runs eagerly, to find its plan")

    @contextlib.contextmanager
    def _refusal_kept(self, planner: Planner) -> Iterator[None]:
        try:
            yield
        except Disturbed:
            self._note_eager(f"{_first_change(planner.guards)} changed while its plan was being made")
        except NotCached:
            raise
        except CaptureError as error:
            self._refuse(self._bindings_for(planner.call), error, planner.guards, not planner.leaves_fast_path)

    def _refuse(
        self, bindings: Bindings, error: CaptureError, guards: Guards | None, may_use_dynamo: bool, patience: int = 0
    ) -> None:
        divided = self._division.after(error, may_use_dynamo)
        self._session.divisions += bindings.refused is None or bindings.refused.reason != str(error)
        bindings.refuse(str(error), guards, divided, patience)
        if not divided:
            self._session.answer_eagerly(str(error), self._label)

    def _ask_for_code(self) -> None:
        """It may wait for a compiler, so the caller holds no lock."""
        session = self._session
        with self._lock:
            new_plans, self._new_plans = self._new_plans, []
        for bound, inputs in new_plans:
            session.uses.mark(self._label, use := Use(*bound))
            session.is_review_due = True
            if live := bound.binding.live:
                with imports_uninterrupted():
                    session.autotuning.start(use, inputs)
                    session.prepare(use, live.state)
                    session.autotuning.advance_unless_busy()

    def _bindings_for(self, call: Call) -> Bindings:
        return self.bindings.get(call.signature) or self.bindings.setdefault(call.signature, Bindings(call))

    def _release_stale(self) -> None:
        for bindings in self.bindings.values():
            bindings.release_stale()

    def _note_eager(self, reason: str) -> None:
        self._session.journal.note(EventKind.EAGER, reason, self._label or None)


def _first_change(guards: Guards | None) -> str:
    with contextlib.suppress(CaptureError), failures_contained("looking for changes"):
        if guards and (changes := guards.changes()):
            return changes[0].path
    return "the model"
