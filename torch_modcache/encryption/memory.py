"""The buffer that plaintext is decrypted into."""

import ctypes
import io
import itertools
import mmap
import sys
import time
from functools import cache

_HUGE_PAGE = 2**21
_POPULATE_WRITE = 23  # Linux 5.14
_PARTS_BETWEEN_TRIALS = 16
_has_decrypted = False


def holds_secrets() -> bool:
    """Whether this process has decrypted anything."""
    return _has_decrypted


def private_buffer(length: int) -> memoryview:
    """A page-aligned view of an `io.BytesIO`, which core dumps leave out."""
    global _has_decrypted
    _has_decrypted = True
    page = _HUGE_PAGE if length >= 4 * _HUGE_PAGE else mmap.PAGESIZE
    padded = -(-length // page) * page
    # bytes(n) touches no page, and BytesIO takes it over without a copy.
    whole = io.BytesIO(bytes(padded + page)).getbuffer()
    address = address_of(whole)
    offset = -address % page
    # Page faults cost more than the cipher does, and huge pages need 512 times fewer.
    for advice in ("MADV_DONTDUMP", "MADV_HUGEPAGE"):
        if hasattr(mmap, advice):
            advise(address + offset, padded, getattr(mmap, advice))
    return whole[offset : offset + length]


class PageMapper:
    """Maps the parts of a private buffer ahead of their use, with the size of page that has lately been quicker.

    That is usually the huge one. But a virtual machine may give idle huge pages to its host, and they return slowly.
    """

    def __init__(self) -> None:
        self._parts = itertools.count(1)
        self._seconds_for_huge = self._seconds_for_small = 0.0

    def map(self, part: memoryview) -> None:
        if sys.platform != "linux" or len(part) < _HUGE_PAGE:
            return
        is_trial = next(self._parts) % _PARTS_BETWEEN_TRIALS == 0
        is_huge = (self._seconds_for_huge <= self._seconds_for_small) != is_trial
        address, start = address_of(part), time.perf_counter()
        if is_huge:
            advise(address, len(part), _POPULATE_WRITE)
            self._seconds_for_huge = time.perf_counter() - start
        else:
            for advice in (mmap.MADV_NOHUGEPAGE, _POPULATE_WRITE, mmap.MADV_HUGEPAGE):
                advise(address, len(part), advice)
            self._seconds_for_small = time.perf_counter() - start


def discard(part: memoryview) -> None:
    """Gives the system the whole pages in a part of a private buffer. They must be written before they are read."""
    address = address_of(part)
    skipped = -address % mmap.PAGESIZE
    if hasattr(mmap, "MADV_DONTNEED") and (pages := (len(part) - skipped) // mmap.PAGESIZE) > 0:
        advise(address + skipped, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def stop_gathering_pages(buffer: memoryview) -> None:
    """Linux would in time fill the gaps that `discard` leaves, to make huge pages again."""
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        advise(address_of(buffer), len(buffer), mmap.MADV_NOHUGEPAGE)


def address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def advise(address: int, length: int, advice: int) -> None:
    """Unlike mmap's own method, this takes any memory and lets other threads run. Advice may be ignored."""
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)  # not on import, since Windows has no such library
