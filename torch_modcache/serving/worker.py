"""The one thread that runs the model, since each call of it uses all the cores."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache.batching.jobs import DONE, Job, JobQueue
from torch_modcache.process.garbage import return_free_memory

_SECONDS_BETWEEN_TRIMS = 5


class Result(NamedTuple):
    job: int  # its position
    value: Any


class Worker:
    def __init__(self, queues: Mapping[type, JobQueue], note_batch: Callable[[type, int], None]) -> None:
        """There is a queue for each class of job."""
        self._queues, self._note_batch = queues, note_batch
        self._inbox: queue.SimpleQueue[Sequence[Job] | None] = queue.SimpleQueue()
        self._outbox: list[tuple[asyncio.Queue[Result], Result]] = []
        self._step_start: float | None = None
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._work, name="modcache serving", daemon=True)
        self._thread.start()

    @property
    def seconds_in_this_step(self) -> float:
        start = self._step_start
        return 0 if start is None else time.monotonic() - start

    def stop(self, seconds: float) -> bool:
        """False: it is still in a call of the model."""
        self._inbox.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    @contextlib.contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[AsyncIterator[Result]]:
        """The last value of each job is DONE. Leaving the block cancels them all."""
        results: asyncio.Queue[Result] = asyncio.Queue()
        for position, job in enumerate(jobs):
            job.report = partial(self._report, results, position)
        self._inbox.put(jobs)
        try:
            yield _until_done(results, len(jobs))
        finally:
            for job in jobs:
                job.is_cancelled = True

    def _report(self, results: asyncio.Queue[Result], position: int, value: Any) -> None:
        if isinstance(value, Exception):
            value = value.with_traceback(None)  # whose frames hold tensors
        self._outbox.append((results, Result(position, value)))

    def _work(self) -> None:
        next_trim = 0.0
        with torch.no_grad():
            while self._take_jobs():
                for kind, jobs in self._queues.items():
                    if jobs.is_busy:
                        self._run_a_round(kind, jobs)
                if time.monotonic() > next_trim:  # caches of ever other sizes leave gaps in the heap
                    return_free_memory()
                    next_trim = time.monotonic() + _SECONDS_BETWEEN_TRIMS

    def _take_jobs(self) -> bool:
        while not (self._inbox.empty() and any(jobs.is_busy for jobs in self._queues.values())):
            if (jobs := self._inbox.get()) is None:
                return False
            for job in jobs:
                self._queues[type(job)].add(job)
        return True

    def _run_a_round(self, kind: type, jobs: JobQueue) -> None:
        self._step_start = time.monotonic()
        try:
            for rows in jobs.round():
                self._deliver()
                self._note_batch(kind, rows)
                self._step_start = time.monotonic()
        except Exception as error:  # such as a lack of memory between two calls of the model
            jobs.fail(error)
        self._step_start = None
        self._deliver()

    def _deliver(self) -> None:
        """All at once, since each wakes the other thread."""
        outbox, self._outbox = self._outbox, []
        if outbox:
            with contextlib.suppress(RuntimeError):  # the server has ended
                self._loop.call_soon_threadsafe(_put_each, outbox)


def _put_each(outbox: list[tuple[asyncio.Queue[Result], Result]]) -> None:
    for results, result in outbox:
        results.put_nowait(result)


async def _until_done(results: asyncio.Queue[Result], count: int) -> AsyncIterator[Result]:
    while count:
        result = await results.get()
        if isinstance(result.value, Exception):
            raise result.value
        count -= result.value is DONE
        yield result
