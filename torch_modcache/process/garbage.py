"""When memory is freed: never by the collector during a trace, and at once after large temporaries."""

import ctypes
import gc
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch_modcache.process.concurrency import new_lock
from torch_modcache.process.patches import undone_afterwards

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # as in glibc's malloc.h
_GROWTH_BYTES, _SECONDS_BETWEEN_LOOKS = 2**26, 0.02

_lock = new_lock()
_pauses: set[object] = set()  # those of several threads can overlap
_usual_threshold = 0


@contextmanager
def collection_paused() -> Iterator[None]:
    """Its callbacks and finalizers would pass for part of forward.

    It is paused by a threshold of zero, so that the program can go on using `gc.disable` and `gc.enable`.
    """
    pause = object()
    with undone_afterwards(lambda: _end(pause)):
        _begin(pause)
        yield


def _begin(pause: object) -> None:
    global _usual_threshold
    with _lock:
        if not _pauses:
            _usual_threshold = gc.get_threshold()[0]
        _pauses.add(pause)
        gc.set_threshold(0)


def _end(pause: object) -> None:
    with _lock:
        is_last = _pauses == {pause}
        if is_last and gc.get_threshold()[0] == 0:  # or else the program has set another meanwhile
            gc.set_threshold(_usual_threshold)
        _pauses.discard(pause)


def keep_free_memory() -> None:
    """For good, so only for a process that ends soon. Glibc then reuses large blocks, if the main thread asks for them.

    It would map new pages for each, and their first touch takes longer than most arithmetic.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, -1)


@contextmanager
def free_memory_returned() -> Iterator[None]:
    """Also meanwhile, as the process grows. Temporaries between kept activations leave gaps that nothing fits."""
    is_over = threading.Event()

    def watch() -> None:
        settled = _resident_bytes()
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            if _resident_bytes() > settled + _GROWTH_BYTES:
                return_free_memory()
                settled = _resident_bytes()
            settled = min(settled, _resident_bytes())

    return_free_memory()
    watcher = threading.Thread(target=watch, name="modcache memory", daemon=True)
    try:
        with suppress(RuntimeError):  # the process may have no further thread
            watcher.start()
        yield
    finally:
        is_over.set()
        if watcher.is_alive():
            watcher.join()
    return_free_memory()


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def return_free_memory() -> None:
    """After rare work with large temporaries. Glibc keeps what lies between the blocks that are still in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
