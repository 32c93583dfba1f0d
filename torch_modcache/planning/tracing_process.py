"""Traces in a forked copy of this process, so that no request waits for it.

A thread would not do. A trace runs the user's forward on tensors without data, and the program would see whatever that
forward stores meanwhile. It would also compete with requests for the GIL. The copy has the model and the inputs as they
were at the call, and nothing that it changes reaches the program.
"""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from torch_modcache.compiler import process as compiler_process
from torch_modcache.compiler.limits import jobs_at_once
from torch_modcache.errors import Disturbed
from torch_modcache.guards import settings
from torch_modcache.process.concurrency import Task, on_fork
from torch_modcache.process.exiting import at_normal_exit
from torch_modcache.process.forking import fork_would_wait

SWITCH_VARIABLE = "TORCH_MODCACHE_FORK"
MOST_PROCESSES = 16  # most of which only wait for their turn
_MOST_AT_ONCE = 4  # since each may need as much memory as a call of the plain model
_NICENESS = 10
_SECONDS_WITHOUT_PROGRESS = 30
_START, _GO_ON_ALONE = b"start", b"go on alone"

Result = TypeVar("Result")

_connections: set[Connection] = set()
_copy: int | None = None  # this process, if it is a copy


def can_fork(has_gradients: bool) -> bool:
    """Accelerators, autograd's threads for them, and the libraries of distributed training do not survive a fork."""
    return (
        sys.platform == "linux"
        and os.environ.get(SWITCH_VARIABLE) != "0"
        and not torch.cuda.is_initialized()
        and not (has_gradients and torch.accelerator.device_count())
        and not (torch.distributed.is_available() and torch.distributed.is_initialized())
    )


def has_room(most: int) -> bool:
    return len(_connections) < most and not fork_would_wait()


class Unlike(Disturbed):
    """The copy does not behave as the program does, so what it finds is of no use."""


def is_copy() -> bool:
    return _copy == os.getpid()


def start(
    work: Callable[[], Result], follow_up: Callable[[Result], None], awaited: threading.Event | None = None
) -> Task[Result]:
    """`work` runs in the copy. `follow_up` runs on a thread here, or in the copy if this process has ended by then.

    With `awaited`, the copy starts once that is set. The program then only waits, so no cores need be left to it.
    """
    is_awaited = awaited is not None
    ours, theirs = Pipe()
    _connections.add(ours)
    must_wait = len(_connections) > _most_at_once(is_awaited)
    try:
        with theirs:
            if (process := os.fork()) == 0:
                _run_copy(theirs, must_wait, 0 if is_awaited else _NICENESS, work, follow_up)
    except OSError:
        _close(ours)
        raise
    task: Task[Result] = Task()
    cancel_leave_taking = at_normal_exit(partial(_take_leave, ours))
    task.add_done_callback(lambda _: cancel_leave_taking())
    arguments = (process, ours, awaited, follow_up, task)
    threading.Thread(target=_supervise, args=arguments, name="modcache tracing", daemon=True).start()
    return task


def _take_leave(connection: Connection) -> None:
    with contextlib.suppress(OSError):
        connection.send_bytes(_GO_ON_ALONE)


def _most_at_once(is_awaited: bool) -> int:
    return max(1, min(jobs_at_once() - 1, _MOST_AT_ONCE) if is_awaited else jobs_at_once() // 2)


@cache
def _turns(is_awaited: bool) -> threading.Semaphore:
    return threading.Semaphore(_most_at_once(is_awaited))


def _supervise(
    process: int,
    connection: Connection,
    awaited: threading.Event | None,
    follow_up: Callable[[Any], None],
    task: Task[Any],
) -> None:
    try:
        if awaited:
            awaited.wait()
        with _turns(awaited is not None):
            connection.send_bytes(_START)
            _await_reply(process, connection)
        result = pickle.loads(connection.recv_bytes())  # only our own copy has the other end
        if isinstance(result, Unlike):
            raise result
        follow_up(result)
    except Exception as error:
        task.set_exception(error)
    else:
        task.set_result(result)
    finally:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program may reap every child itself
            if os.waitpid(process, os.WNOHANG) == (0, 0):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)
        _close(connection)


def _await_reply(process: int, connection: Connection) -> None:
    """The copy can be stuck on a lock that another thread held at the fork."""
    used = None
    while not connection.poll(_SECONDS_WITHOUT_PROGRESS):
        user_and_system_time = slice(11, 13)
        earlier, used = used, Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[user_and_system_time]
        if used == earlier:
            raise TimeoutError("it made no progress")


def _run_copy(
    connection: Connection, must_wait: bool, niceness: int, work: Callable[[], Any], follow_up: Callable[[Any], None]
) -> NoReturn:
    try:
        _detach(connection.fileno())
        os.nice(niceness)
        # If the program ends first, only the copies whose turn it was go on, or they would all trace at once.
        is_alone = connection.recv_bytes() == _GO_ON_ALONE
        if is_alone and must_wait:
            os._exit(0)
        result = work()
        if not is_alone:
            with contextlib.suppress(OSError):
                connection.send_bytes(pickle.dumps(result))
            connection.recv_bytes()  # the program kills this process, or takes its leave. If it is killed, this raises.
        follow_up(result)
        compiler_process.take_leave()
    except Unlike as error:
        connection.send_bytes(pickle.dumps(error))
    finally:
        os._exit(0)


def _detach(kept: int) -> None:
    """Makes sure that the copy does nothing in the program's name."""
    global _copy
    _copy = os.getpid()
    gc.freeze()  # the program's garbage may have finalizers, such as one that removes a temporary folder
    os.setpgid(0, 0)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # A client would wait for the copy to close its socket. The numbers stay taken, since objects still hold them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {kept, nothing}:
        os.dup2(nothing, descriptor)
    if not settings.has_thread_count_been_asked():
        torch.set_num_threads(1)


def _close(connection: Connection) -> None:
    _connections.discard(connection)
    connection.close()


def _forget_the_parents_copies() -> None:
    for connection in list(_connections):
        _close(connection)
    _turns.cache_clear()


on_fork(after_in_child=_forget_the_parents_copies)
