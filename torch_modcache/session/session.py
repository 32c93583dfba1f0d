"""What the dispatchers of one wrapper share: its options, caches, journal and routers."""

import concurrent.futures
import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary

import torch

from torch_modcache.cache.encrypted import EncryptedCodeCache
from torch_modcache.cache.plans import PlanCache
from torch_modcache.cache.shared import open_store
from torch_modcache.checking.choice import Choice
from torch_modcache.compiler.builds import InProcessCompile
from torch_modcache.compiler.finder import CodeFinder
from torch_modcache.compiler.packed_code import PackedCode
from torch_modcache.compiler.sources import CodeSources
from torch_modcache.compiler.targets import for_training, require_known_targets
from torch_modcache.errors import CaptureError, CompileError, NoDeviceError
from torch_modcache.executor.router import Router
from torch_modcache.executor.schedule import Schedule
from torch_modcache.options import Options
from torch_modcache.passes.channels import carry_layouts
from torch_modcache.plan.plan import Plan
from torch_modcache.precision.monitor import PrecisionMonitor
from torch_modcache.precision.report import report_on, warning_about
from torch_modcache.process.forking import end_openmp_threads_at_each_fork
from torch_modcache.reporting.journal import Answer, EventKind, Journal
from torch_modcache.reporting.report import Report
from torch_modcache.reporting.subgraph import SubgraphReport
from torch_modcache.reporting.work import Arithmetic, Work
from torch_modcache.session.rivals import Rivals
from torch_modcache.session.uses import Use, Uses, WeightHolder
from torch_modcache.session.waiting import wait_for

# After a move, a patient call waits this long for new code, which is enough for the back ends that take milliseconds.
_SECONDS_FOR_A_MOVE = 0.2
# A whole plan with less eager arithmetic than this, such as a few random draws, is not worth a warning.
_NOTABLE_OPERATIONS = 2**16


class Learner(Protocol):
    def awaited_traces(self) -> list[Future[Any]]: ...

    def rows_of_latest_trace(self) -> list[SubgraphReport]: ...


class Session:
    def __init__(self, options: Options, secret: bytes | None = None, packed: PackedCode | None = None) -> None:
        """With a `secret`, engines are cached too. `packed` is the code of a packed model."""
        require_known_targets(options)
        end_openmp_threads_at_each_fork()
        self.options, self.journal, self.uses = options, Journal(), Uses()
        self.store = store = open_store(options.cache, self.journal.cache_problem)
        self.plans = PlanCache(store)
        self.rivals = Rivals(self.journal)
        self.learners: WeakSet[Learner] = WeakSet()
        self.may_fork = True
        self.divisions = 0  # how often a module has turned out not to be one graph, or has been divided another way
        self.cause_of_division = ""
        self.is_review_due = False  # whether the share of compiled arithmetic may have changed
        self._reviewed_divisions = 0
        self._reviewed_choices: WeakSet[Choice] = WeakSet()
        self._latest_work: dict[Any, Work | None] = {}
        self._warming_threads: list[int] = []
        self._gathering_threads: dict[int, threading.Event] = {}
        # Engines are as large as the model, so they never go to a shared tier.
        self._engine_cache = EncryptedCodeCache(secret, store.local(), self.journal) if secret and store else None
        self._finder = CodeFinder(CodeSources(options, store, self.journal, packed))
        self._finders = [self._finder]
        self._is_packed = packed is not None
        self._routers: dict[str, Router] = {}
        self._further_routers: WeakValueDictionary[tuple[str, int], Router] = WeakValueDictionary()

    def router_for(self, digest: str, plan: Plan, owner: int | None = None) -> Router:
        """`owner` is the id of a module. Modules with one plan share a router, unless it holds copies of weights."""
        router = self._routers.get(digest) or self._routers.setdefault(digest, self._new_router(plan))
        if owner is None or not router.holds_weights:
            return router
        if router.owner not in (None, owner):
            router = self._further_routers.get((digest, owner)) or self._new_router(plan)
            self._further_routers[digest, owner] = router
        router.owner = owner
        return router

    def _new_router(self, plan: Plan) -> Router:
        if plan.training:
            return Router(plan, self._training_finder)
        laid_out = carry_layouts(plan) if self.options.freeze and not self._is_packed else plan
        return Router(laid_out, self._finder, self._engine_cache)

    def take_up_choice(self, holder: WeightHolder, label: str) -> None:
        """Gives the holder the plan for the precisions that its monitor has chosen, and lets go of the old one."""
        assert holder.precision
        plan, earlier = holder.precision.choice.plan, holder.router
        if (router := self.router_for(plan.digest, plan, earlier.owner)) is not earlier:
            holder.router, router.awaits_measurement = router, True
            self._routers = {digest: other for digest, other in list(self._routers.items()) if other is not earlier}
            self.uses.last_prepared.pop(earlier, None)
            self.journal.note(EventKind.MISS, "the layers' precisions were chosen again for new data", label or None)

    def let_go_of(self, model: torch.nn.Module) -> None:
        """Another has taken its place. The other models' plans become known again at their next calls."""
        owners = set(map(id, model.modules()))
        self._routers = {digest: one for digest, one in list(self._routers.items()) if one.owner not in owners}
        self._latest_work = {}
        self.uses.forget()

    @cached_property
    def _training_finder(self) -> CodeFinder:
        self._finders.append(finder := CodeFinder(CodeSources(for_training(self.options), self.store, self.journal)))
        return finder

    def prepare(self, use: Use, state: Sequence[torch.Tensor], trains: bool = False) -> Schedule:
        """Asks for the plan's code, and says how a call should run now. It may wait, so the caller holds no lock."""
        sized, router = use.sized, use.sized.router
        self.uses.last_prepared[router] = use
        if standing := router.standing_schedule(sized.sizes):  # as for each new token
            sized.schedule = standing
            return standing
        # In training and under deterministic algorithms, the switch must come at the same call in every run.
        is_patient = trains or not self.options.background or torch.are_deterministic_algorithms_enabled()
        # Only a miss waits. A move does not.
        is_miss = not router.has_started or (not sized.schedule.subgraphs and not router.is_displaced())
        if is_patient and is_miss:
            wait_for(lambda: sized.settle(state).awaited)
        known = sized.schedule.awaited
        schedule = sized.settle(state)
        if not router.has_started and _in_process_compiles(schedule):
            wait_for(lambda: _in_process_compiles(sized.settle(state)), may_show_progress=False)
            schedule = sized.schedule
        elif is_patient and (fresh := set(_in_process_compiles(schedule)).difference(known)):
            concurrent.futures.wait(fresh, _SECONDS_FOR_A_MOVE)
        self.announce_failures(schedule)
        return schedule

    @property
    def is_warming_up(self) -> bool:
        return threading.get_ident() in self._warming_threads

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        self._warming_threads.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._warming_threads.remove(thread)

    @property
    def end_of_gathering(self) -> threading.Event | None:
        """What a trace waits for, if this thread is inside `traces_gathered`."""
        return self._gathering_threads.get(threading.get_ident())

    @contextlib.contextmanager
    def traces_gathered(self) -> Iterator[None]:
        """A warm-up's traces are forked, and start together afterwards. Sooner, they would stall torch's threads."""
        thread = threading.get_ident()
        end = self._gathering_threads[thread] = threading.Event()
        try:
            yield
        finally:
            self._gathering_threads.pop(thread, None)
            end.set()

    def conclude(self, answer: Answer, label: Any = "") -> None:
        """After each of the user's calls. Under `torch.compile` those are graphs, each with a `label` of its own."""
        self._latest_work[label] = answer.work
        if self.is_review_due and answer.work:
            self._warn_if_mostly_eager(answer.work)
        if self.options.precision and (answer.ran_code or not self.divisions):  # else some parts may lack plans
            self._warn_if_mostly_wider()

    def _warn_if_mostly_wider(self) -> None:
        choices = [monitor.choice for monitor in _monitors_of(list(self.uses.in_last_call.values()))]
        if not all(choice in self._reviewed_choices for choice in choices):
            self._reviewed_choices.update(choices)
            if message := warning_about(choices):
                self.journal.warn_once("wider", message)

    def _warn_if_mostly_eager(self, work: Work) -> None:
        if self._reviewed_divisions != self.divisions:  # the next call goes another way
            self._reviewed_divisions = self.divisions
            return
        arithmetic = work.arithmetic()
        if not arithmetic.is_known:
            return
        self.is_review_due = False
        eager = arithmetic.total - arithmetic.compilable
        is_notable = self.cause_of_division or eager > _NOTABLE_OPERATIONS
        if eager > arithmetic.compilable and is_notable and not self.journal.has_warned_of_eager:
            subgraphs = (one for use in self.uses.all() for one in use.sized.plan.subgraphs)
            reasons = [self.cause_of_division, *(one.eager_reason for one in subgraphs), "it is outside any module"]
            consequence = f"{eager / arithmetic.total:.0%} of the model's arithmetic runs eagerly"
            self.journal.warn_eager(consequence, next(filter(None, reasons)))

    def wait_for_traces(self) -> None:
        wait_for(lambda: [task for learner in list(self.learners) for task in learner.awaited_traces()], "tracing")

    def wait(self) -> None:
        self.wait_for_traces()
        uses = self.uses.all()
        for router in dict.fromkeys(use.sized.router for use in uses):
            router.recheck()

        def awaited() -> list[Future[Any]]:
            futures: list[Future[Any]] = [task for finder in self._finders for task in finder.pending()]
            for holder, sized in uses:
                if (state := holder.state) is not None:
                    with contextlib.suppress(NoDeviceError):  # nothing is pending then, and the next call will say why
                        futures += sized.settle(state).awaited
            return futures

        wait_for(awaited)
        for use in uses:
            self.announce_failures(use.sized.schedule)

    def report(self) -> Report:
        """It only reads, so a subgraph shows the device that the last call or `wait` chose for it."""
        uses, journal = dict(self.uses.in_last_call), self.journal
        works = [work.arithmetic() for work in list(self._latest_work.values()) if work]
        rows = [row for module, use in uses.items() for row in use.sized.rows(module)]
        return Report(
            traces=journal.traces,
            compiles=journal.compiles + sum(finder.uncollected_compiles() for finder in self._finders),
            compiled_calls=journal.compiled_calls,
            eager_calls=journal.eager_calls,
            subgraphs=rows + [row for learner in list(self.learners) for row in learner.rows_of_latest_trace()],
            events=journal.events(),
            moves=list(journal.moves),
            timings=_timings_of(uses.values()),
            compiled_share=Arithmetic.of_all(works).compiled_share if self._latest_work else None,
            trace_seconds=journal.trace_seconds,
            precision=report_on(_monitors_of(uses.values())),
        )

    def announce_failures(self, schedule: Schedule) -> None:
        for name, reason in schedule.failures:
            if self.options.strict:
                raise CompileError(f"{name}: {reason}")
            self.journal.warn_eager(f"{name} runs eagerly", reason)

    def answer_eagerly(self, reason: str, name: str, error: type[CaptureError] = CaptureError) -> None:
        if self.options.strict:
            raise error(reason)
        self.journal.note(EventKind.EAGER, reason, name or None)
        self.journal.warn_eager(f"{name or 'the model'} runs eagerly", reason)


def _monitors_of(uses: Iterable[Use]) -> list[PrecisionMonitor]:
    return [holder.precision for holder, _ in uses if holder.precision]


def _timings_of(uses: Iterable[Use]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for code, count in Counter(one.code for use in uses for one in use.sized.schedule.subgraphs).items():
        for backend, seconds in code.timings().items():
            totals[backend] = totals.get(backend, 0) + seconds * count
    return totals


def _in_process_compiles(schedule: Schedule) -> list[Future[Any]]:
    return [task for task in schedule.awaited if isinstance(task, InProcessCompile)]
