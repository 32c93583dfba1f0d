"""The compiler process. It keeps compilers' crashes and global settings out of the user's process."""

import contextlib
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import torch

from torch_modcache import internals
from torch_modcache.backends.base import with_defaults
from torch_modcache.cache.disk import DiskStore
from torch_modcache.cache.shared import SharedStore
from torch_modcache.checking.float32_modes import adopt_modes
from torch_modcache.compiler import limits
from torch_modcache.compiler.contest import Contest
from torch_modcache.compiler.job import TIME_LIMIT_SECONDS, Job
from torch_modcache.compiler.messages import Reply, Request, StoreAddress
from torch_modcache.compiler.orders import Orders
from torch_modcache.errors import summarize
from torch_modcache.symbolic.symbols import tracing_lock

_SCRATCH_PREFIX = "modcache-compiler-"


def main(float32_modes: dict[str, Any], spool: int, replies: int) -> None:
    adopt_modes(float32_modes)
    sys.setswitchinterval(0.0002)  # a check gives up the GIL at each operator, and must not wait 5 ms to get it back
    os.set_inheritable(replies, False)  # or a compiler that outlives a crash would keep the pipe open
    torch.set_num_threads(min(torch.get_num_threads(), limits.usable_cores()))
    with _scratch_folder() as scratch:
        server = _Server(replies, scratch)
        orders = Orders(server.stop)
        orders.run(_import_compilers)
        with ThreadPoolExecutor(limits.jobs_at_once()) as compilers:
            running: list[Future[None]] = []
            for ticket in orders.jobs():
                request = Request.decode(os.pread(spool, ticket.length, ticket.offset))
                if all(job.done() for job in running):
                    running.clear()
                    shutil.rmtree(scratch / "inductor", ignore_errors=True)
                if request.runs_alone:
                    wait(running)
                running.append(compilers.submit(orders.run, partial(server.serve, request)))
                if request.runs_alone:
                    wait(running)
    os._exit(0)  # tearing torch down takes a second and does nothing of use


def _import_compilers() -> None:
    internals.aot_compile, internals.lowerings  # noqa: B018 - seconds of imports, before the first job is there


class _Server:
    def __init__(self, replies: int, scratch: Path) -> None:
        self._replies, self._scratch, self._reply_lock = replies, scratch, threading.Lock()

    def serve(self, request: Request) -> None:
        watchdog = threading.Timer(TIME_LIMIT_SECONDS, self._give_up, [request])
        watchdog.start()
        try:
            with tracing_lock:  # imports of torch's compiler stack are not safe across threads
                backend = with_defaults(pkgutil.resolve_name(request.backend)())
            job = (Contest if "contest_parts" in request.job else Job).from_json(request.job)
            built = job.run(backend, request.store and _open_store(request.store))
            reply = Reply(request.number, compiled_here=built.compiled_here, **built.entry._asdict()).encode()
        except BaseException as error:
            reply = Reply(request.number, summarize(error)).encode()
        watchdog.cancel()
        self._send(reply)

    def _send(self, reply: bytes) -> None:
        # If the script has ended, go on: its other jobs still fill the cache.
        with self._reply_lock, contextlib.suppress(BrokenPipeError), open(self._replies, "wb", closefd=False) as pipe:
            pipe.write(reply)

    def _give_up(self, request: Request) -> None:
        reason = f"it reached its time limit of {TIME_LIMIT_SECONDS} s"
        self._send(Reply(request.number, reason, ends_process=True).encode())
        self.stop()

    def stop(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # our own group: this process and its compilers


def _open_store(address: StoreAddress) -> DiskStore:
    folder = Path(address.folder)
    return SharedStore(address.url, folder, address.limit) if address.url else DiskStore(folder, address.limit)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Every temporary file of the compilers goes here, precompiled headers included, and none stays."""
    _remove_abandoned_scratch()
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX) as folder, filelock.FileLock(Path(folder, "in-use")):
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, "inductor"))
        os.environ["TRITON_CACHE_DIR"] = str(Path(folder, "triton"))
        yield Path(folder)


def _remove_abandoned_scratch() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            # A very new folder may not be locked yet.
            if status.st_uid == os.geteuid() and time.time() - status.st_mtime > 60:
                with filelock.FileLock(folder / "in-use", timeout=0):
                    shutil.rmtree(folder)
