"""Threads for the builds that must happen in this process. Queued builds are dropped when the script ends.

Each back end has one queue, so it is never entered twice, and never waits for another back end.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from torch_modcache.errors import CompileError, summarize
from torch_modcache.process.concurrency import Task, new_lock, on_fork
from torch_modcache.process.forking import fork_delayed

Result = TypeVar("Result")
_THREAD_NAME = "modcache builder"


class _Queued(NamedTuple):
    work: Callable[[], Any]
    task: Task[Any]


_lock = new_lock()
_queues: dict[str, deque[_Queued]] = {}  # a queue is here for as long as its thread lives
on_fork(after_in_child=_queues.clear)


def submit(queue_name: str, work: Callable[[], Result], task: Task[Result] | None = None) -> Task[Result]:
    task = task or Task()
    with _lock:
        if queue_name not in _queues:
            # Not a daemon: ending the interpreter inside a compiler's native code can abort the process.
            threading.Thread(target=_serve, args=[queue_name], name=_THREAD_NAME, daemon=False).start()
        _queues.setdefault(queue_name, deque()).append(_Queued(work, task))
    return task


def _serve(queue_name: str) -> None:
    while True:
        with _lock:
            if not _queues.get(queue_name):
                _queues.pop(queue_name, None)
                return
        _run(_queues[queue_name].popleft())


@torch.no_grad()
def _run(queued: _Queued) -> None:
    work, task = queued
    if _script_has_ended():
        task.cancel()
    with fork_delayed():
        if task.set_running_or_notify_cancel():
            try:
                task.set_result(work())
            except BaseException as error:
                task.set_exception(CompileError(summarize(error)))  # a new error, which keeps no frames alive


def _script_has_ended() -> bool:
    others = (thread for thread in threading.enumerate() if thread.name != _THREAD_NAME)
    return not any(thread.is_alive() and not thread.daemon for thread in others)
