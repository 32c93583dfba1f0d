"""Deals with the calls of one module that no plan covers, and keeps the plans that come of them."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache.capture.dynamo import DynamoGraph
from torch_modcache.errors import (
    CaptureError,
    Disturbed,
    NeedsPython,
    NotCached,
    StateChanges,
    failures_contained,
    summarize,
)
from torch_modcache.executor.router import Router
from torch_modcache.guards.call import Call
from torch_modcache.guards.changes import changes_in, result_of
from torch_modcache.guards.guards import Guards
from torch_modcache.guards.observation import Observation, observe
from torch_modcache.plan.plan import Layouts
from torch_modcache.planning import background, forked_builds, tracing_process
from torch_modcache.planning.attempts import Attempts
from torch_modcache.planning.background import BackgroundTrace
from torch_modcache.planning.binding import Binding
from torch_modcache.planning.bindings import Bindings, BoundPlan, Refused
from torch_modcache.planning.divider import Divider
from torch_modcache.planning.eager_watch import EagerWatch
from torch_modcache.planning.lookup import Lookup, NotFound
from torch_modcache.planning.numbers import VaryingNumbers, with_other_numbers
from torch_modcache.planning.placement import require_a_device
from torch_modcache.planning.plan_limit import PlanLimit
from torch_modcache.planning.rejection import Rejected, error_of, refusal_for
from torch_modcache.planning.stages import Bound, Observed
from torch_modcache.planning.verify import EagerRefuses
from torch_modcache.process.concurrency import new_lock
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
    call: Call


@dataclass
class _PendingTrace:
    trace: BackgroundTrace
    bindings: Bindings
    work: UncountedWork
    awaits_a_call: bool = False

    @property
    def guards(self) -> Guards:
        return self.trace.observed.state.guards


class Learner:
    def __init__(
        self,
        model: torch.nn.Module,
        session: Session,
        name: str,
        label: str,
        divider: Divider,
        dynamo_graph: DynamoGraph | None,
    ) -> None:
        self._model, self._session, self._name, self._label = model, session, name, label
        self._divider, self._dynamo_graph = divider, dynamo_graph
        self.bindings: dict[Any, Bindings] = {}  # by the signature of a call
        self.numbers = VaryingNumbers()
        self.watch = EagerWatch(session.journal, label)
        self._limit = PlanLimit(MOST_PLANS)
        self._last_miss = ""
        self._why_texts_are_divided = ""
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
        return [pending.trace.task for pending in list(self._pending) if not pending.awaits_a_call]

    def rows_of_latest_trace(self) -> list[SubgraphReport]:
        """For the report, if that trace is in the background."""
        return [row for pending in self._pending[-1:] for row in pending.trace.rows(self._label)]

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
        # Each text would be a kind of call of its own, which runs eagerly only to be refused as the others were.
        if not bindings and (reason := self._why_texts_are_divided) and _has_only_texts(call):
            return Refused(reason, None, 0, self._divider.after(NeedsPython(reason), may_use_dynamo=False))
        if reason := self._limit.reason_to_pass_over(call, self.bindings.values()):
            return Refused(reason, None, 0, self._divider.after(CaptureError(reason), may_use_dynamo=False))
        return None

    def _reason_to_postpone(self, bindings: Bindings, call: Call) -> str | None:
        if self._is_being_traced(bindings, call):
            return "its plan is being made in the background"
        if bindings.waits_for_room and self._may_fork(call) and not self._has_room():
            return "its trace has to wait for other work in the background"
        return None

    def _is_being_traced(self, bindings: Bindings, call: Call) -> bool:
        return any(one.bindings is bindings and one.trace.may_cover(call) for one in self._pending)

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
                self._give_up_on_state(known, self._observed(call, seen), changes[0].path)
            else:
                self._plan(call, seen, work)
        if not self._session.is_warming_up:
            self.watch.note_miss(self._last_miss)
        return learned

    def _guards_that_hold(self, bindings: Bindings) -> list[Guards]:
        guards = [live.guards for binding in bindings.all if (live := binding.live)]
        guards += [one.guards for one in self._pending if one.bindings is bindings]
        return [one for one in guards if one.hold()]

    def _give_up_on_state(self, bindings: Bindings, observed: Observed, path: str) -> None:
        """As with a grid that is cached for the latest size. A plan would only serve a size that repeats."""
        for binding in bindings.all:
            bindings.drop(binding)
        self._pending = [one for one in self._pending if one.bindings is not bindings]
        error = error_of(observed, refusal_for(observed, StateChanges("whenever the sizes change", path)))
        self._refuse(bindings, error, None, may_use_dynamo=False, patience=_PAUSE_FOR_STATE_THAT_FOLLOWS_SIZES)

    def _observed(self, call: Call, seen: Observation) -> Observed:
        session = self._session
        observed = Observed.of(self._model, self._name, call, seen, session.options, session.is_warming_up)
        if reason := observed.missing_kernels:  # under the topic by which the search for code would warn
            session.journal.warn_once(reason, f"precision is not lowered, since our kernels are missing: {reason}")
        elif session.options.precision and not observed.options.precision:
            message = "precision is not lowered while gradients are on; call the model inside torch.no_grad()"
            session.journal.warn_once("precision", message)
        return observed

    def _plan(self, call: Call, seen: Observation, work: UncountedWork) -> None:
        """The cache is asked with the call's ints as they are, and again if some of them have now become sizes."""
        session = self._session
        if self._dynamo_graph:
            ahead, fixed = self._dynamo_graph.foreseen(call), call
        else:
            ahead = self.numbers.look_ahead(call) if changes_in(seen.outcome) else []
            fixed = self.numbers.fixed(call)
        self._release_stale()
        lookup = Lookup(self._observed(fixed, seen), session)
        if not (missing := self._settled(lookup.observed, partial(self._look_up, lookup, work))):
            return
        if not self._dynamo_graph:
            cached = session.plans.of_same_class(lookup.observed.parts)
            widened = self.numbers.widened(call, cached, session.options.dynamic)
            if widened.signature != fixed.signature:
                ahead = [*(ahead if widened is call else []), with_other_numbers(widened, fixed, fixed.layouts)]
                lookup = Lookup(self._observed(widened, seen), session)
                if not (missing := self._settled(lookup.observed, partial(self._look_up, lookup, work))):
                    return
        self._settled(lookup.observed, partial(self._make_plan, lookup, missing, ahead, work))

    def _look_up(self, lookup: Lookup, work: UncountedWork) -> NotFound | Rejected | None:
        with fork_delayed():
            if not isinstance(found := lookup.find(), Bound):
                return found
            self._last_miss = self._what_has_changed(found.call)
            if not self._session.options.cached_only:
                self._limit.count(found.call, self._last_miss)
            self._keep(found, work)
        self._note_first_call(found.call)
        return None

    def _what_has_changed(self, call: Call) -> str:
        """Since this wrapper's earlier calls. The cache cannot tell, if it has a plan for this one."""
        if bindings := self.bindings.get(call.signature):
            return f"changed: {bindings.latest_change if bindings.all_for(call.layouts) else 'input sizes'}"
        return f"changed: argument values{', such as a function' if any(map(callable, call.parts.leaves)) else ''}"

    def _make_plan(
        self, lookup: Lookup, missing: NotFound, ahead: list[Layouts], work: UncountedWork
    ) -> Rejected | None:
        session, observed, call = self._session, lookup.observed, lookup.observed.call
        bindings, self._last_miss = self._bindings_for(call), lookup.explain_miss()
        if session.options.cached_only:
            reason = f"cached_only is set, and the cache has no plan for this call ({self._last_miss})"
            bindings.refuse_sizes(call.layouts, reason)
            session.answer_eagerly(reason, self._label, NotCached)
            return None
        if self._is_being_traced(bindings, call):  # which shows only now if one of its ints has become a size
            return None
        forks = self._may_fork(call)
        bindings.waits_for_room = forks and not self._has_room()
        if bindings.waits_for_room:
            return None
        self._limit.count(call, self._last_miss)
        session.journal.note(EventKind.MISS, self._last_miss)
        if not any(session.plans.of_same_class(observed.parts)):
            background.start_compiler_early(session.options, is_awaited=not forks)
        earlier = [*bindings.earlier, *ahead, *missing.other_layouts]
        attempts = Attempts.of(observed, earlier, bindings.sizes_may_vary and missing.sizes_may_vary)
        if forks and self._start_in_background(attempts, work):
            return None
        with fork_delayed():
            outcome = attempts.run(session.router_for, session.journal)
            if isinstance(outcome, Rejected):
                if record := outcome.record():
                    session.plans.keep(record)
                return outcome
            self._keep(outcome.bind(session), work)
        self._note_first_call(call)
        return None

    def _may_fork(self, call: Call) -> bool:
        return background.may_trace(self._session, self._model, call)

    def _has_room(self) -> bool:
        takes_turns = self._label and not self._is_awaited
        return tracing_process.has_room(_MOST_PROCESSES_FOR_PARTS if takes_turns else tracing_process.MOST_PROCESSES)

    def _start_in_background(self, attempts: Attempts, work: UncountedWork) -> bool:
        call = attempts.observed.call
        try:
            trace = BackgroundTrace(attempts, self._session)
        except OSError as error:
            self._stop_forking(error)
            return False
        self._is_awaited &= any(other.waits_for_room for other in self.bindings.values())
        self._pending.append(_PendingTrace(trace, self._bindings_for(call), work))
        self._note_first_call(call)
        return True

    def _adopt_finished(self, between_calls: bool = False) -> None:
        for pending in [one for one in self._pending if one.trace.task.done()]:
            # The state may hold only during calls, as where a method turns eval mode on and off again.
            pending.awaits_a_call = between_calls and not pending.guards.hold()
            if pending.awaits_a_call:
                continue
            self._pending.remove(pending)
            trace = pending.trace
            if trace.task.cancelled():  # it was the parent process's
                self._limit.take_back(trace.observed.call)
            elif error := trace.task.exception():
                self._stop_forking(error)
            else:
                self._settled(trace.observed, partial(self._adopt, pending))

    @imports_uninterrupted()
    def _adopt(self, pending: _PendingTrace) -> Rejected | None:
        if isinstance(outcome := pending.trace.adopt(), Rejected):
            return outcome
        self._keep(outcome.bind(self._session), pending.work)
        return None

    def _stop_forking(self, error: BaseException) -> None:
        self._session.may_fork = False
        reason = f"a trace in a forked process ended with {summarize(error)}, so calls now wait for their traces"
        self._session.journal.note(EventKind.MISS, reason)

    def _keep(self, bound: Bound, work: UncountedWork) -> None:
        call, binding, bindings = bound.call, bound.binding, self._bindings_for(bound.call)
        with failures_contained("laying the plan out"):
            at_sizes = bindings.remember(call, binding, binding.router.plan.sizes_for(call.layouts) or {})
        self._divider.forget()
        bindings.refused, bindings.waits_for_room = None, False
        bindings.sizes_may_vary &= bound.sizes_may_vary
        bindings.all.append(binding)
        work.plan = at_sizes.sized
        self._new_plans.append(_NewPlan(at_sizes, call))

    def _note_first_call(self, call: Call) -> None:
        self._bindings_for(call).earlier.append(call.layouts)
        self._note_eager("the first call of its kind runs eagerly, to find its plan")

    def _settled(self, observed: Observed, step: Callable[[], NotFound | Rejected | None]) -> NotFound | None:
        """Takes a step of the miss, and acts on its failure. None: nothing is left to do for this call."""
        try:
            outcome = _or_rejected(observed, step)
        except Disturbed:
            self._note_eager(f"{_first_change(observed.guards)} changed while its plan was being made")
            return None
        if not isinstance(outcome, Rejected):
            return outcome
        self._refuse(self._bindings_for(observed.call), outcome.error, outcome.guards, outcome.may_use_dynamo)
        if isinstance(outcome.error, NeedsPython) and _has_only_texts(observed.call):
            self._why_texts_are_divided = str(outcome.error)
        return None

    def _refuse(
        self, bindings: Bindings, error: CaptureError, guards: Guards | None, may_use_dynamo: bool, patience: int = 0
    ) -> None:
        divided = self._divider.after(error, may_use_dynamo)
        is_new = bindings.refused is None or bindings.refused.reason != str(error)
        # The plain model has answered this call, so a warm-up needs another one to meet the parts.
        self._session.divisions += is_new or (bool(divided) and self._session.is_warming_up)
        bindings.refuse(str(error), guards, divided, patience)
        if not divided:
            self._session.answer_eagerly(str(error), self._label)

    def _ask_for_code(self) -> None:
        """It may wait for a compiler, so the caller holds no lock."""
        session = self._session
        with self._lock:
            new_plans, self._new_plans = self._new_plans, []
        for bound, call in new_plans:
            session.uses.mark(self._label, use := Use(*bound))
            session.is_review_due = True
            if live := bound.binding.live:
                with imports_uninterrupted():
                    self._build_in_background(bound.binding.router, call)
                    session.prepare(use, live.state)

    def _build_in_background(self, router: Router, call: Call) -> None:
        """If the cache has had the plan, and not all of its code."""
        if (requests := forked_builds.missing(router)) and self._may_fork(call) and self._has_room():
            try:
                forked_builds.start(router, requests)
            except OSError as error:
                self._stop_forking(error)

    def _bindings_for(self, call: Call) -> Bindings:
        return self.bindings.get(call.signature) or self.bindings.setdefault(call.signature, Bindings(call))

    def _release_stale(self) -> None:
        for bindings in self.bindings.values():
            bindings.release_stale()

    def _note_eager(self, reason: str) -> None:
        self._session.journal.note(EventKind.EAGER, reason, self._label or None)


def _or_rejected(observed: Observed, step: Callable[[], NotFound | Rejected | None]) -> NotFound | Rejected | None:
    try:
        return step()
    except NotCached:
        raise
    except CaptureError as error:
        return Rejected.of(observed, error)


def _has_only_texts(call: Call) -> bool:
    return not call.tensors and any(isinstance(leaf, str) for leaf in call.parts.leaves)


def _first_change(guards: Guards | None) -> str:
    with contextlib.suppress(CaptureError), failures_contained("looking for changes"):
        if guards and (changes := guards.changes()):
            return changes[0].path
    return "the model"
