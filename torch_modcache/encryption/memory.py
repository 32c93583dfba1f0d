"""The buffer that plaintext is decrypted into."""

import ctypes
import io
import mmap
from functools import cache

_HUGE_PAGE = 2**21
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
    address = ctypes.addressof(ctypes.c_char.from_buffer(whole))
    offset = -address % page
    # Page faults cost more than the cipher does, and huge pages need 512 times fewer.
    for advice in ("MADV_DONTDUMP", "MADV_HUGEPAGE"):
        if hasattr(mmap, advice):
            advise(address + offset, padded, getattr(mmap, advice))
    return whole[offset : offset + length]


def advise(address: int, length: int, advice: int) -> None:
    """Unlike mmap's own method, this takes any memory and lets other threads run. Advice may be ignored."""
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)  # not on import, since Windows has no such library
