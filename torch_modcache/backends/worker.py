"""The compiler process. It keeps compilers' crashes and global settings out of the user's process."""

import contextlib
import json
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
from pathlib import Path
from typing import Any

import filelock

from torch_modcache import internals
from torch_modcache.backends.job import TIME_LIMIT_SECONDS, Job
from torch_modcache.backends.process import TICKET
from torch_modcache.cache.shared import SharedStore
from torch_modcache.cache.store import DiskStore
from torch_modcache.errors import summarize
from torch_modcache.plan.symbols import tracing_lock

_SCRATCH_PREFIX = "modcache-compiler-"
# One generates code, which is Python, while the others wait for C++ compilers of about 500 MB each.
_THREADS = min(os.cpu_count() or 1, 8) + 1

Reply = tuple[dict[str, Any], bytes]


def main() -> None:
    sys.setswitchinterval(0.0002)  # a check gives up the GIL at each operator, and must not wait 5 ms to get it back
    spool = int(sys.argv[2])
    replies = os.dup(1)
    os.dup2(2, 1)  # what compilers print must not get among the replies
    with (
        _scratch_folder() as scratch,
        ThreadPoolExecutor(1) as replier,
        ThreadPoolExecutor(_THREADS) as compilers,
    ):
        internals.aot_compile, internals.lowerings  # noqa: B018 - seconds of imports, before the first job is there
        running: list[Future[Reply]] = []
        while ticket := sys.stdin.buffer.read(TICKET.size):
            offset, length = TICKET.unpack(ticket)
            message = json.loads(os.pread(spool, length, offset))
            if all(job.done() for job in running):
                running.clear()
                shutil.rmtree(scratch / "inductor", ignore_errors=True)
            if not message["concurrent"]:
                wait(running)
            running.append(compilers.submit(_serve, message, scratch))
            replier.submit(_reply, replies, running[-1])  # in order
            if not message["concurrent"]:  # so that a crash is blamed on the right job
                running[-1].result()
    os._exit(0)  # tearing torch down takes a second and does nothing of use


def _serve(message: dict[str, Any], scratch: Path) -> Reply:
    watchdog = threading.Timer(TIME_LIMIT_SECONDS, _give_up, [scratch])
    watchdog.start()
    try:
        with tracing_lock:  # imports of torch's compiler stack are not safe across threads
            backend = pkgutil.resolve_name(message["backend"])()
        store = message["store"] and _open_store(*message["store"])
        built = Job.from_json(message["job"]).run(backend, store)
    except BaseException as error:
        return {"error": summarize(error)}, b""
    finally:
        watchdog.cancel()
    return {"header": built.entry.header, "compiled_here": built.compiled_here}, built.entry.payload


def _open_store(folder: str, limit: int, url: str | None) -> DiskStore:
    return SharedStore(url, Path(folder), limit) if url else DiskStore(Path(folder), limit)


def _reply(replies: int, job: Future[Reply]) -> None:
    reply, payload = job.result()
    # If the script has ended, go on: its other jobs still fill the cache.
    with contextlib.suppress(BrokenPipeError), open(replies, "wb", closefd=False) as pipe:
        pipe.write(json.dumps({**reply, "length": len(payload)}).encode() + b"\n" + payload)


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


def _give_up(scratch: Path) -> None:
    print(f"after its time limit of {TIME_LIMIT_SECONDS} s", file=sys.stderr, flush=True)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # our own group: this process and its compilers
