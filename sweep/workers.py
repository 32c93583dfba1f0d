"""Gives each run a forked process, which starts with the libraries imported and can be killed."""

import multiprocessing
import time
from collections import deque
from multiprocessing.connection import wait
from typing import NamedTuple

from trial import Outcome, Result, Run, attempt

FORK = multiprocessing.get_context("fork")


class Worker(NamedTuple):
    run: Run
    process: multiprocessing.Process
    started: float


def results_of(runs, backend, processes, time_limit):
    """Yields each run as it ends, with its result and the seconds that it took."""
    waiting, workers = deque(runs), {}
    try:
        while waiting or workers:
            while waiting and len(workers) < processes:
                pipe, worker = _start(waiting.popleft(), backend)
                workers[pipe] = worker
            answered = wait(list(workers), timeout=1)
            for pipe, worker in list(workers.items()):
                seconds = time.monotonic() - worker.started
                if pipe in answered or seconds > time_limit:
                    hung = Result(Outcome.HUNG, f"no result after {time_limit} s")
                    result = _receive(pipe, worker.process) if pipe in answered else hung
                    _end(pipe, workers.pop(pipe))
                    yield worker.run, result, seconds
    finally:
        for pipe, worker in workers.items():
            _end(pipe, worker)


def _start(run, backend):
    pipe, far_end = FORK.Pipe(duplex=False)
    process = FORK.Process(target=lambda: far_end.send(attempt(run, backend)))
    process.start()
    far_end.close()
    return pipe, Worker(run, process, time.monotonic())


def _receive(pipe, process):
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return Result(Outcome.RAISED, f"the process ended with status {process.exitcode}")


def _end(pipe, worker):
    worker.process.kill()
    worker.process.join()
    pipe.close()
