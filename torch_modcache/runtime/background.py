"""One thread for the builds that must happen in this process. Queued ones are dropped when the script ends."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from torch_modcache.errors import CompileError, summarize

Result = TypeVar("Result")

_lock = threading.Lock()
_queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()


def now(work: Callable[[], Result], future: Future[Result] | None = None) -> Future[Result]:
    future = future or Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(CompileError(summarize(error)))  # a new error, which keeps no frames alive
    return future


def later(work: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()
    with _lock:
        _queue.append((work, future))
        if len(_queue) == 1:
            # Not a daemon: ending the interpreter inside a compiler's native code can abort the process.
            threading.Thread(target=_work, name="modcache builder", daemon=False).start()
    return future


@torch.no_grad()
def _work() -> None:
    while True:
        work, future = _queue[0]
        if not threading.main_thread().is_alive() and _only_builders_left():
            future.cancel()
        if future.set_running_or_notify_cancel():
            now(work, future)
        del work, future
        with _lock:
            _queue.popleft()
            if not _queue:
                return


def _only_builders_left() -> bool:
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return not any(thread.is_alive() and not thread.daemon for thread in others)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _queue.clear()


os.register_at_fork(after_in_child=_forget)
