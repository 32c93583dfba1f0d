"""The user's side of the compiler process (worker.py)."""

import contextlib
import json
import os
import select
import struct
import subprocess
import sys
import tempfile
import threading
from collections import deque
from concurrent.futures import Future
from typing import IO, Any

from torch_modcache.backends.job import Built, Job
from torch_modcache.backends.protocol import Backend
from torch_modcache.cache.store import DiskStore, Entry
from torch_modcache.errors import CompileError

IDLE_SECONDS = 30
_LAST_WORDS_BYTES = 2000
# Jobs wait in a file that has no name, and the pipe carries only this: the offset and length of each.
# So submitting never blocks, and the jobs outlive a script that ends at once.
TICKET = struct.Struct("QQ")
_SETTINGS = ("PATH", "CXX", "TORCH_MODCACHE_SECRET", "AWS_", "FSSPEC_")
_START = """
import json, os, sys
os.nice(10)  # before the seconds that importing torch takes
sys.path[:] = json.loads(sys.argv[1])
from torch_modcache.backends.worker import main
main()
"""

Request = tuple[dict[str, Any], Future[Built]]


class _Worker:
    def __init__(self) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.queue: deque[Request] = deque()
        self.environment = dict(os.environ), list(sys.path)
        self.process = subprocess.Popen(
            # -P and our own sys.path: the same packages as here, and no file of the working folder in their place.
            [sys.executable, "-P", "-c", _START, json.dumps(list(map(str, sys.path))), str(self._spool.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,  # not the user's: whoever reads that would wait for the worker to end
            pass_fds=[self._spool.fileno()],
            bufsize=0,
            # Its checks run kernels, whose idle threads would otherwise spin while the compilers need the cores.
            env={**os.environ, "OMP_WAIT_POLICY": "PASSIVE"},
            # Out of reach of the user's Ctrl-C. Not a new session: Linux shares the CPU equally between sessions,
            # whatever their niceness, and eager calls then run several times slower.
            process_group=0,
        )
        assert self.process.stdin and self.process.stdout
        self.tickets: IO[bytes] = self.process.stdin
        self._replies: IO[bytes] = self.process.stdout
        threading.Thread(target=self._collect, name="modcache compiler", daemon=True).start()

    def send(self, request: Request) -> None:
        self.queue.append(request)
        data = json.dumps(request[0]).encode()
        offset = self._spool.seek(0, os.SEEK_END)
        self._spool.write(data)
        self._spool.flush()
        with contextlib.suppress(BrokenPipeError):  # it has died, and _collect will pass the job on
            self.tickets.write(TICKET.pack(offset, len(data)))

    def retire(self) -> None:
        """The worker finishes what it has, and ends."""
        global _worker
        self.tickets.close()
        if _worker is self:
            _worker = None

    def _collect(self) -> None:
        with open(self._replies.fileno(), "rb", closefd=False) as replies:
            waiting = select.poll()
            waiting.register(replies, select.POLLIN)
            while True:
                if not self.queue and not waiting.poll(IDLE_SECONDS * 1000):
                    with _lock:
                        if not self.queue:
                            self.retire()
                    continue
                line = replies.readline()
                if not line.endswith(b"\n"):
                    break
                reply = json.loads(line)
                payload = replies.read(reply["length"])
                if len(payload) < reply["length"]:
                    break
                _, future = self.queue.popleft()
                if "error" in reply:
                    future.set_exception(CompileError(reply["error"]))
                else:
                    future.set_result(Built(Entry(reply["header"], payload), reply["compiled_here"]))
        self._after_exit()

    def _after_exit(self) -> None:
        status = self.process.wait()
        with _lock:
            self.retire()
            if self.queue:
                self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
                last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
                error = CompileError(f"the compiler process ended with status {status} {last_words}".strip())
                self.queue.popleft()[1].set_exception(error)
            while self.queue:  # these are not to blame
                _send(self.queue.popleft())
        for file in (self._spool, self._log, self._replies):
            file.close()


_lock = threading.RLock()
_worker: _Worker | None = None


def can_isolate(backend: Backend) -> bool:
    """Whether another process can import the back end's class."""
    kind = type(backend)
    return backend.isolated and kind.__module__ != "__main__" and "<locals>" not in kind.__qualname__


def submit(backend: Backend, job: Job, store: DiskStore | None) -> Future[Built]:
    message = {
        "backend": f"{type(backend).__module__}:{type(backend).__qualname__}",
        "concurrent": getattr(backend, "concurrent", False),
        "job": job.to_json(),
        "store": store and [str(store.folder), store.limit, store.url],
    }
    future: Future[Built] = Future()
    with _lock:
        _send((message, future))
    return future


def start_early() -> None:
    """Lets the worker import its compilers while this process traces."""
    global _worker
    with _lock, contextlib.suppress(OSError):
        _worker = _worker or _Worker()


def _send(request: Request) -> None:
    global _worker
    try:
        if _worker and _compiler_settings(*_worker.environment) != _compiler_settings(dict(os.environ), sys.path):
            _worker.retire()
        _worker = _worker or _Worker()
        _worker.send(request)
    except OSError as error:
        if _worker and request in _worker.queue:
            _worker.queue.remove(request)
        request[1].set_exception(CompileError(f"the compiler process cannot be given work: {error}"))


def _compiler_settings(environment: dict[str, str], path: list[str]) -> tuple[Any, ...]:
    return {name: value for name, value in environment.items() if name.startswith(_SETTINGS)}, path


def _forget_worker() -> None:
    """A forked child has no collecting thread, and its copy of the pipe would keep the worker alive."""
    global _lock
    _lock = threading.RLock()
    if _worker:
        _worker.retire()


os.register_at_fork(after_in_child=_forget_worker)
