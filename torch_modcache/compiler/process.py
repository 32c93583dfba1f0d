"""The user's side of the compiler process (worker.py)."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from itertools import count
from typing import IO, Any, NamedTuple

from torch_modcache.backends import BaseBackend
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.checking.float32_modes import current_modes
from torch_modcache.compiler.job import Built, Job
from torch_modcache.compiler.messages import Order, Reply, Request, StoreAddress, Ticket
from torch_modcache.compiler.orders import LOW_PRIORITY
from torch_modcache.errors import CompileError
from torch_modcache.process.concurrency import Task, new_lock, on_fork
from torch_modcache.process.exiting import at_normal_exit
from torch_modcache.process.forking import fork_delayed

IDLE_SECONDS = 30
_IDLE_SECONDS_WITH_A_GPU = 1  # its context takes hundreds of MB there, which only ending gives back
_LAST_WORDS_BYTES = 2000
_SETTINGS = ("PATH", "CXX", "CUDA_", "TORCH_MODCACHE_SECRET", "AWS_", "FSSPEC_")
_START = """
import concurrent.futures, importlib, json, os, sys
sys.path[:] = json.loads(sys.argv[1])
niceness, *descriptors = map(int, sys.argv[3:])
# Importing torch takes seconds. This thread keeps its priority, for the jobs that a caller waits for.
with concurrent.futures.ThreadPoolExecutor(1, initializer=os.nice, initargs=(niceness,)) as thread:
    worker = thread.submit(importlib.import_module, "torch_modcache.compiler.worker").result()
worker.main(json.loads(sys.argv[2]), *descriptors)
"""


class _Unanswered(NamedTuple):
    request: Request
    task: Task[Built]


class _Settings(NamedTuple):
    """What a running compiler process would have got wrong if it has changed since."""

    environment: dict[str, str]
    path: list[str]
    float32_modes: dict[str, Any]  # which its checks must compute in, since their tolerance follows from them

    @classmethod
    def now(cls) -> "_Settings":
        environment = {name: value for name, value in dict(os.environ).items() if name.startswith(_SETTINGS)}
        return cls(environment, list(map(str, sys.path)), current_modes())


class _CompilerProcess:
    def __init__(self, is_awaited: bool) -> None:
        self.settings = _Settings.now()
        self._unanswered: dict[int, _Unanswered] = {}  # the oldest first
        self._end_is_explained = self._has_used_a_gpu = False
        self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # A child that another thread forked just now would keep the far ends of the pipes open.
        with fork_delayed(brief=True):
            # Replies have a pipe of their own, since anything may print: a compiler, or the user's sitecustomize.
            reading, writing = os.pipe()
            self._replies = open(reading, "rb", buffering=0)  # noqa: SIM115
            with open(writing, "wb"):
                self._process = self._start(0 if is_awaited else LOW_PRIORITY, [self._spool.fileno(), writing])
            assert self._process.stdin
            self._tickets: IO[bytes] = self._process.stdin
            self._cancel_leave_taking = at_normal_exit(self.take_leave)
            _running.add(self)
        if is_awaited:
            self.tell(Ticket(Order.CALLER_WAITS))
        threading.Thread(target=self._collect, name="modcache compiler", daemon=True).start()

    def _start(self, niceness: int, descriptors: list[int]) -> "subprocess.Popen[bytes]":
        arguments = [
            json.dumps(self.settings.path),
            json.dumps(self.settings.float32_modes),
            *map(str, [niceness, *descriptors]),
        ]
        return subprocess.Popen(
            # -P and our own sys.path: the same packages as here, and no file of the working folder in their place.
            [sys.executable, "-P", "-c", _START, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._log,  # not the user's: whoever reads that would wait for this process to end
            pass_fds=descriptors,
            bufsize=0,
            # Its checks run kernels, whose idle threads would otherwise spin while the compilers need the cores.
            env={**os.environ, "OMP_WAIT_POLICY": "PASSIVE"},
            # Out of reach of the user's Ctrl-C. Not a new session: Linux shares the CPU equally between sessions,
            # whatever their niceness, and eager calls then run several times slower.
            process_group=0,
        )

    def send(self, item: _Unanswered) -> None:
        data = item.request.encode()
        offset = self._spool.seek(0, os.SEEK_END)
        if self._spool.write(data) != len(data):
            raise OSError("the temporary folder is full")
        self._unanswered[item.request.number] = item
        self._has_used_a_gpu |= item.request.job["device"].startswith("cuda")
        if not _waiting_threads:  # it may have been started for a caller that did not stay
            self.tell(Ticket(Order.NOBODY_WAITS))
        self.tell(Ticket(Order.COMPILE, offset, len(data)))

    def tell(self, ticket: Ticket) -> None:
        with contextlib.suppress(BrokenPipeError):  # it has died, and _collect will pass its jobs on
            self._tickets.write(ticket.encode())

    def hurry(self) -> None:
        self.tell(Ticket(Order.CALLER_WAITS))
        # Work that has begun at low priority stays there, unless the system lets this user raise it.
        with contextlib.suppress(PermissionError, ProcessLookupError):
            os.setpriority(os.PRIO_PGRP, self._process.pid, os.nice(0))

    def take_leave(self) -> None:
        """Without this, the process ends as soon as this one does."""
        with _lock:
            if self in _running:
                self.tell(Ticket(Order.FINISH_ALONE))

    def retire(self) -> None:
        """The process finishes what it has, and ends."""
        global _current
        if _current is self:
            self.tell(Ticket(Order.FINISH))
            _current = None

    def close(self) -> None:
        self._cancel_leave_taking()
        _running.discard(self)
        for file in (self._tickets, self._spool, self._log, self._replies):
            file.close()

    def _collect(self) -> None:
        with open(self._replies.fileno(), "rb", closefd=False) as replies:
            waiting = select.poll()
            waiting.register(replies, select.POLLIN)
            while True:
                if not self._unanswered and not waiting.poll(self._idle_seconds() * 1000):
                    with _lock:
                        if not self._unanswered:
                            self.retire()
                elif reply := Reply.read(replies):
                    self._settle(reply)
                else:
                    break
        self._after_exit(self._process.wait())

    def _idle_seconds(self) -> float:
        return _IDLE_SECONDS_WITH_A_GPU if self._has_used_a_gpu else IDLE_SECONDS

    def _settle(self, reply: Reply) -> None:
        self._end_is_explained |= reply.ends_process
        if not (item := self._unanswered.pop(reply.number, None)):  # it finished just as its time ran out
            return
        if reply.header is None:
            item.task.set_exception(CompileError(reply.error))
        else:
            item.task.set_result(Built(Entry(reply.header, reply.payload), reply.compiled_here))

    def _after_exit(self, status: int) -> None:
        """A job is blamed only if it ran alone. Those that may have run together are tried again, one by one."""
        with _lock:
            self.retire()
            left = list(self._unanswered.values())
            if left and not self._end_is_explained:
                if left[0].request.runs_alone:
                    message = f"the compiler process ended with status {status} {self._last_words()}"
                    left.pop(0).task.set_exception(CompileError(message.strip()))
                else:
                    left = [item._replace(request=item.request._replace(runs_alone=True)) for item in left]
            for item in left:
                _send(item)
            self.close()

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]


_lock = new_lock()
_current: _CompilerProcess | None = None  # the one that takes new jobs
_running: set[_CompilerProcess] = set()
_waiting_threads: list[int] = []
_request_numbers = count()


def can_isolate(backend: BaseBackend) -> bool:
    """Whether this system can run the compiler process, and that process can import the back end's class."""
    kind = backend.implementation
    is_importable = kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__
    return backend.isolated and is_importable and hasattr(os, "pread")


def submit(backend: BaseBackend, job: Job, store: DiskStore | None) -> Task[Built]:
    name = f"{backend.implementation.__module__}:{backend.implementation.__qualname__}"
    address = StoreAddress(str(store.folder), store.limit, store.url) if store else None
    item = _Unanswered(Request(next(_request_numbers), name, not backend.concurrent, job.to_json(), address), Task())
    with _lock:
        _send(item)
    return item.task


def start_early(is_awaited: bool = False) -> None:
    """Lets the process import its compilers while this one traces."""
    global _current
    with _lock, contextlib.suppress(OSError):
        _current = _current or _CompilerProcess(is_awaited)


@contextlib.contextmanager
def awaited() -> Iterator[None]:
    """While a caller waits, compiling has that caller's priority."""
    with _lock:
        _waiting_threads.append(threading.get_ident())
        for one in _running:
            one.hurry()
    try:
        yield
    finally:
        with _lock:
            _waiting_threads.remove(threading.get_ident())
            for one in () if _waiting_threads else _running:
                one.tell(Ticket(Order.NOBODY_WAITS))


def take_leave() -> None:
    """For a process that will end with `os._exit`, and whose jobs should be finished."""
    for one in list(_running):
        one.take_leave()


def retire() -> None:
    """The next job starts a new process."""
    with _lock:
        if _current:
            _current.retire()


def _send(item: _Unanswered) -> None:
    global _current
    try:
        if _current and _current.settings != _Settings.now():
            _current.retire()
        _current = _current or _CompilerProcess(bool(_waiting_threads))
        _current.send(item)
    except OSError as error:
        item.task.set_exception(CompileError(f"the compiler process cannot be given work: {error}"))


def _close_the_parents_pipes() -> None:
    """A forked child has no collecting thread, and its copies of the pipes would keep the compiler process alive."""
    global _current
    _current = None
    _waiting_threads[:] = [thread for thread in _waiting_threads if thread == threading.get_ident()]
    for one in list(_running):
        one.close()


on_fork(after_in_child=_close_the_parents_pipes)
