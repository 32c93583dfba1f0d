"""Calls of forward that wait at the same time run as one batch, where that is shown to change no answer."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

import torch

from torch_modcache.batching.jobs import DONE
from torch_modcache.batching.joining import Call, Joining
from torch_modcache.batching.streams import STREAMS, start_streams
from torch_modcache.packing.packed_plan import PackedPlan
from torch_modcache.text.lengths import groups_by_length

_MOST_ROWS, _MOST_BYTES = 64, 32 << 20  # of a batch, with its inputs and outputs
Results = list[list[torch.Tensor]]


class _Work(NamedTuple):
    calls: list[Call]
    compute: Callable[[], Results]


class CallQueue:
    def __init__(self, plans: list[PackedPlan]) -> None:
        self._joining, self._waiting = Joining(plans), list[Call]()
        self._running: dict[Future[Results], list[Call]] = {}
        # Only a plan without state or draws may run beside itself, and only the CPU has cores to share out.
        is_pure = not any(plan.router.plan.updates or plan.router.plan.random for plan in plans)
        is_on_the_cpu = all(one.devices[0] == "cpu" for plan in plans for one in plan.router.plan.subgraphs)
        self._streams = start_streams() if plans and is_pure and is_on_the_cpu else None

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, call: Call) -> None:
        self._joining.classify(call)
        self._waiting.append(call)

    def fail(self, error: Exception) -> None:
        for calls in (self._waiting, *self._running.values()):
            for call in calls:
                call.report(error)
        self._waiting, self._running = [], {}

    def round(self) -> Iterator[int]:
        self._waiting = [call for call in self._waiting if not call.is_cancelled]
        while self._waiting and len(self._running) <= STREAMS:  # one more, so that no stream waits for this thread
            calls, compute = self._next_work()
            if not (self._streams and (self._waiting or self._running)):  # it may have all the cores
                yield from self._finish(calls, compute)
                return
            self._running[self._streams.submit(compute)] = calls
        for finished in wait(self._running, return_when=FIRST_COMPLETED).done:
            yield from self._finish(self._running.pop(finished), finished.result)

    def _next_work(self) -> _Work:
        calls = self._group_of_the_oldest()
        batch = self._joining.join(calls) if len(calls) > 1 else None
        if len(calls) > 1 and not batch:
            for call in self._waiting:
                if call.kind is not None:
                    self._joining.classify(call)
        calls = calls if batch else calls[:1]
        self._waiting = [call for call in self._waiting if call not in calls]
        return _Work(calls, batch.results if batch else lambda: [_result_of(calls[0])])

    def _finish(self, calls: list[Call], get_results: Callable[[], Results]) -> Iterator[int]:
        try:
            for call, result in zip(calls, get_results(), strict=True):
                call.report(result)
                call.report(DONE)
        except Exception as error:
            if len(calls) > 1:  # one by one, they show whose values the model refuses
                for call in calls:
                    call.kind = None
                self._waiting[:0] = calls
            else:
                calls[0].report(error)
        yield max(sum(call.rows for call in calls), 1)

    def _group_of_the_oldest(self) -> list[Call]:
        oldest = self._waiting[0]
        alike = [call for call in self._waiting if call.kind == oldest.kind] if oldest.kind else [oldest]
        if len(alike) > 1 and oldest.length:
            # As if all had as many rows as the oldest, which is mostly so.
            groups = groups_by_length([call.length * oldest.rows for call in alike], _MOST_ROWS)
            alike = [alike[position] for position in sorted(next(group for group in groups if 0 in group))]
        group, rows = alike[:1], oldest.rows
        most_rows = _most_rows_like(oldest) if len(alike) > 1 else 0
        for call in alike[1:]:
            if rows + call.rows <= most_rows:
                group.append(call)
                rows += call.rows
        return group


def _result_of(call: Call) -> list[torch.Tensor]:
    outputs = call.outputs()
    return [outputs[position] for position in call.wanted]


def _most_rows_like(call: Call) -> int:
    size = sum(tensor.nbytes for tensor in call.inputs) + sum(call.fit.output_bytes())
    return min(_MOST_ROWS, _MOST_BYTES * call.rows // max(size, 1))
