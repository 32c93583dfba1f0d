"""Answers each call of one module: from a plan where one holds, and else from its parts or from the module itself."""

from collections.abc import Collection
from typing import Any

import torch

from torch_modcache.capture.dynamo import DynamoGraph
from torch_modcache.dispatch.runner import PlanRunner
from torch_modcache.dispatch.streak import Streak
from torch_modcache.errors import CaptureError, NeedsInterpreter, NoDeviceError, summarize
from torch_modcache.executor.faults import InputRefused
from torch_modcache.executor.growing import GrowingCaches
from torch_modcache.executor.schedule import Schedule
from torch_modcache.executor.sized_plan import SizedPlan
from torch_modcache.guards import watcher
from torch_modcache.guards.call import Call
from torch_modcache.planning.binding import Live
from torch_modcache.planning.bindings import Bindings, BoundPlan, Refused
from torch_modcache.planning.divider import Divider
from torch_modcache.planning.functions import FunctionModule
from torch_modcache.planning.learner import Learned, Learner
from torch_modcache.planning.verify import check_call
from torch_modcache.precision.monitor import PrecisionMonitor, Verdict
from torch_modcache.reporting.journal import Answer, EventKind
from torch_modcache.reporting.work import UncountedWork, Work
from torch_modcache.session.session import Session
from torch_modcache.session.uses import Use


class Dispatcher:
    def __init__(
        self,
        model: torch.nn.Module,
        session: Session,
        divider: Divider,
        name: str,
        label: str,
        dynamo_graph: DynamoGraph | None,
    ) -> None:
        """`name` is the module's in the wrapped model. `label` is its name in the report."""
        self.model, self.session = model, session
        self._divider, self._label, self._dynamo_graph = divider, label, dynamo_graph
        self.learner = Learner(model, session, name, label, divider, dynamo_graph)
        self._bindings, self._numbers = self.learner.bindings, self.learner.numbers
        self._runner = PlanRunner(session, label, model)
        self._latest: tuple[Any, Bindings | None] = None, None

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], caches: GrowingCaches | None) -> Answer:
        """`caches` are those of the `generate` that makes this call."""
        if watcher.state.watching:
            return self._plain(args, kwargs)
        self.learner.watch.calls += 1
        try:
            if caches:
                call = caches.earlier_calls.call_of(self, args, kwargs, self.model.training)
            else:
                call = Call(args, kwargs, self.model.training, in_generate=False)
        except CaptureError as error:
            reason, children_may_be_graphs = str(error), isinstance(error, NeedsInterpreter)
        else:
            if self._dynamo_graph:
                call.treat_as_sizes(list(self._dynamo_graph.sizes))
            elif self._numbers.any_known:
                self._numbers.mark(call, self._bindings)
            signature, bindings = self._latest
            if signature is not call.signature:  # that of a repeat is the same object, which spares comparing it
                bindings = self._bindings.get(call.signature)
                if bindings and call.is_repeat:
                    self._latest = call.signature, bindings
            bound = bindings and bindings.sized_plans.get(call.layouts)
            if bound and (live := bound.binding.live) and live.guards.hold():
                return self._run(bound, call, live, caches)
            return self._answer_miss(bindings, call, caches)
        self._find_modules(args, kwargs)
        if children_may_be_graphs and (divided := self._divider.after(NeedsInterpreter(reason), may_use_dynamo=False)):
            return divided(args, kwargs)
        return self._refuse(reason, args, kwargs)

    def streak_from(self, kwargs: dict[str, Any], changing: Collection[str], caches: GrowingCaches) -> Streak | None:
        """If a plan covers this call of `generate`'s, and suits one. The arguments named `changing` differ in each."""
        try:
            call = caches.earlier_calls.call_of(self, (), kwargs, self.model.training)
        except CaptureError:
            return None
        if self._numbers.any_known:
            self._numbers.mark(call, self._bindings)
        if not ((bindings := self._bindings.get(call.signature)) and (bound := bindings.covering(call))):
            return None
        return Streak.of(bound, call, [kwargs[name] for name in changing], caches, self._runner, self.session)

    def _answer_miss(self, bindings: Bindings | None, call: Call, caches: GrowingCaches | None) -> Answer:
        if bindings and (bound := bindings.covering(call)):
            return self._run_if_live(bound, call, caches)
        if caches and caches.release():  # a trace should see what eager would
            return self.dispatch(call.args, call.kwargs, caches)
        self._find_modules(call.args, call.kwargs)
        if divided := self._divider.before_tracing():
            return divided(call.args, call.kwargs)
        outcome = self.learner.resolve(call)
        if isinstance(outcome, BoundPlan):
            return self._run_if_live(outcome, call, caches)
        if isinstance(outcome, Learned):
            return Answer(outcome.result, False, outcome.work)
        if isinstance(outcome, Refused):
            if outcome.divided:
                return outcome.divided(call.args, call.kwargs)
            return self._refuse(outcome.reason, call.args, call.kwargs)
        return self._plain(call.args, call.kwargs, UncountedWork())

    def _find_modules(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(self.model, FunctionModule):
            self.model.find_modules(args, kwargs)

    def _run_if_live(self, bound: BoundPlan, call: Call, caches: GrowingCaches | None) -> Answer:
        live = bound.binding.live
        return self._run(bound, call, live, caches) if live else self._plain(call.args, call.kwargs, UncountedWork())

    def _run(self, bound: BoundPlan, call: Call, live: Live, caches: GrowingCaches | None) -> Answer:
        (binding, sized), session, state = bound, self.session, live.state
        if binding.pending_check and not self.learner.passes_check(binding, call):
            return self._plain(call.args, call.kwargs, UncountedWork())
        use = Use(binding, sized)
        schedule = self._runner.schedule(use, state)
        if not schedule.is_useful:
            if schedule.awaited:
                session.journal.note(EventKind.EAGER, "code is still compiling")
            return self._plain(call.args, call.kwargs, sized)
        if binding.precision and (
            answer := self._answer_if_too_inexact(binding.precision, bound, call, schedule, state, caches)
        ):
            return answer
        try:
            if session.options.check:
                check_call(self.model, binding, sized, call, state)
                schedule = sized.schedule
            run = self._runner.compute(use, schedule, call.tensors, state, caches, call.modes.autocast is not None)
        except CaptureError as error:
            reason = str(error)
        except InputRefused as error:
            reason, failure = None, summarize(error.__cause__) if error.__cause__ and not error.args else str(error)
        else:
            result = binding.answer(sized, run.values, call.parts.containers, caches)
            for weight in live.derived_weights:
                weight.refresh()
            return Answer(result, run.ran_code, sized)
        # Outside the handlers, so that a user's error arrives as the plain model raises it, with nothing chained.
        if reason:
            return self._refuse(reason, call.args, call.kwargs)
        answer = self._plain(call.args, call.kwargs)  # which raises if the input is at fault
        self.learner.watch.note_failure(f"its plan does not take the values of these inputs ({failure})")
        return answer

    def _answer_if_too_inexact(
        self,
        monitor: PrecisionMonitor,
        bound: BoundPlan,
        call: Call,
        schedule: Schedule,
        state: list[torch.Tensor],
        caches: GrowingCaches | None,
    ) -> Answer | None:
        (binding, sized), session = bound, self.session
        reason = "its error at the lowered precision is over the limit"
        try:
            is_replaced = sized.router is not binding.router  # by another thread
            verdict = (
                Verdict.CHOSEN_AGAIN
                if is_replaced
                else monitor.review(sized, schedule, call, state, session.is_warming_up)
            )
        except NoDeviceError:
            raise
        except (CaptureError, InputRefused):  # the call itself meets that too
            return None
        except Exception as error:  # mostly the input's fault, and then the plain model raises too
            verdict, reason = Verdict.TOO_INEXACT, f"measuring its precision failed with {type(error).__name__}"
        if verdict is Verdict.FITS:
            return None
        if verdict is Verdict.TOO_INEXACT:
            answer = self._plain(call.args, call.kwargs, UncountedWork())
            self.learner.watch.note_failure(reason)
            return answer
        session.take_up_choice(binding, self._label)
        sized_plans = self._bindings[call.signature].sized_plans
        for layouts, other in list(sized_plans.items()):
            if other.binding is binding and other.sized.router is not binding.router:
                sized_plans[layouts] = BoundPlan(binding, SizedPlan(binding.router, other.sized.sizes))
        return self.dispatch(call.args, call.kwargs, caches)

    def _refuse(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        self.session.answer_eagerly(reason, self._label)
        with self._divider.counted_as_eager():
            return self._plain(args, kwargs)

    def _plain(self, args: tuple[Any, ...], kwargs: dict[str, Any], work: Work | None = None) -> Answer:
        return Answer(self.model.forward(*args, **kwargs), False, work)
