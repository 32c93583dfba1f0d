"""Decides which of a wrapper's subgraphs are worth a contest with a rival back end, and takes up the outcome."""

import threading
from collections import defaultdict

from torch_modcache.compiler.subgraph_code import SubgraphCode
from torch_modcache.errors import summarize
from torch_modcache.executor.schedule import ReadySubgraph, Schedule
from torch_modcache.operators import families
from torch_modcache.process.concurrency import Task, new_lock
from torch_modcache.process.forking import fork_delayed
from torch_modcache.reporting.journal import EventKind, Journal
from torch_modcache.session.waiting import wait_for

CALLS_BETWEEN_REVIEWS = 61  # a prime, so that plans which take turns are all seen
SECONDS_IN_TORCH = 30.0  # about what the rival's build costs
LEAST_SHARE_IN_TORCH = 1 / 3
# The rival would call the same kernels, and they take most of the time of a subgraph that has them.
_NO_FASTER_IN_RIVAL = frozenset({"mm", "addmm", "bmm", "baddbmm"}).union(
    families.CONVOLUTIONS, families.RECURRENCES, families.ATTENTION_KERNELS, families.ATTENTION_BACKWARDS
)


class Rivals:
    def __init__(self, journal: Journal) -> None:
        self.calls_until_review = CALLS_BETWEEN_REVIEWS
        self._journal, self._lock = journal, new_lock()
        self._seconds_in_torch: defaultdict[SubgraphCode, float] = defaultdict(float)
        self._contests: dict[SubgraphCode, Task[None]] = {}

    def review(self, schedule: Schedule) -> None:
        """The plan's latest run stands for all the calls since the last review."""
        self.calls_until_review = CALLS_BETWEEN_REVIEWS
        for ready in schedule.subgraphs:
            timing, code = ready.route.timing(), ready.code
            if timing and timing.seconds_in_torch > LEAST_SHARE_IN_TORCH * timing.seconds:
                with self._lock:
                    self._seconds_in_torch[code] += timing.seconds_in_torch * CALLS_BETWEEN_REVIEWS
                    is_due = self._seconds_in_torch[code] > SECONDS_IN_TORCH and code not in self._contests
                    if is_due and _could_gain(ready):
                        self._contests[code] = Task()
                        threading.Thread(target=self._hold, args=[code], name="modcache rival", daemon=True).start()

    def wait(self) -> None:
        wait_for(lambda: [task for task in list(self._contests.values()) if not task.done()], "comparing back ends")

    def _hold(self, code: SubgraphCode) -> None:
        try:
            with fork_delayed():
                contest = code.start_contest()
            if contest:
                built = contest.result()
                with fork_delayed():
                    code.end_contest(built)
        except Exception as error:
            message = f"a rival back end could not be timed: {summarize(error)}"
            self._journal.note(EventKind.BUILD, message, code.request.subgraph.name)
        finally:
            self._contests[code].set_result(None)


def _could_gain(ready: ReadySubgraph) -> bool:
    names = set(map(families.aten_name, ready.code.torch_operators))
    return bool(names) and names.isdisjoint(_NO_FASTER_IN_RIVAL) and not ready.code.request.graph.lowered
