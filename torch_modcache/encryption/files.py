"""Reading from wherever a caller has the file, and writing one so that it appears whole or not at all."""

import contextlib
import ctypes
import io
import mmap
import os
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from torch_modcache.encryption.atomic import appearing
from torch_modcache.encryption.keys import looks_like_a_key
from torch_modcache.encryption.memory import advise
from torch_modcache.encryption.segments import ReadInto
from torch_modcache.errors import DamagedFileError, OverwriteError

PathLike = str | os.PathLike[str]
Readable = PathLike | bytes | bytearray | memoryview | IO[bytes]

_MADV_POPULATE_WRITE = 23  # Linux 5.14; the mmap module has no name for it


class Source(NamedTuple):
    size: int
    read_into: ReadInto

    def read(self, offset: int, length: int) -> bytes:
        self.read_into(buffer := memoryview(bytearray(length)), offset)
        return bytes(buffer)

    def after(self, start: int) -> ReadInto:
        return lambda buffer, offset: self.read_into(buffer, start + offset)


@contextlib.contextmanager
def reading(given: Readable) -> Iterator[Source]:
    """An open file is read from where it stands to its end."""
    if isinstance(given, str | os.PathLike):
        _require_path(given)
        with open(given, "rb") as file:
            status, descriptor = os.fstat(file.fileno()), file.fileno()
            if not stat.S_ISREG(status.st_mode):
                yield _from_bytes(file.read())
                return
            yield Source(
                status.st_size, lambda buffer, offset: _require_all(os.preadv(descriptor, [buffer], offset), buffer)
            )
    elif isinstance(given, bytes | bytearray | memoryview):
        yield _from_bytes(given)
    elif isinstance(given, io.TextIOBase) or not hasattr(given, "read"):
        raise TypeError(f"expected a path, bytes or a file opened with 'rb', not a {type(given).__name__}")
    else:
        yield _from_file(given) if getattr(given, "seekable", bool)() else _from_bytes(given.read())


def _from_bytes(data: bytes | bytearray | memoryview) -> Source:
    view = memoryview(data).cast("B")

    def read_into(buffer: memoryview, offset: int) -> None:
        part = view[offset : offset + len(buffer)]
        _require_all(len(part), buffer)
        buffer[:] = part

    return Source(len(view), read_into)


def _from_file(file: IO[bytes]) -> Source:
    start, lock = file.tell(), threading.Lock()

    def read_into(buffer: memoryview, offset: int) -> None:
        filled = 0
        with lock:
            file.seek(start + offset)
            while filled < len(buffer) and (data := file.read(len(buffer) - filled)):
                buffer[filled : filled + len(data)] = data
                filled += len(data)
        _require_all(filled, buffer)

    file.seek(0, os.SEEK_END)
    return Source(file.tell() - start, read_into)


def _require_all(count: int, buffer: memoryview) -> None:
    if count != len(buffer):
        raise DamagedFileError("the file is cut short")


def _require_path(path: PathLike) -> None:
    # An OSError would repeat the name.
    if looks_like_a_key(str(path)) and not os.path.exists(path):
        raise ValueError("a key was given where the file's path belongs")


def replacing(path: PathLike) -> contextlib.AbstractContextManager[int]:
    """A descriptor of a new file, which takes the path's place once it is on disk."""
    return appearing(_target_of(path), 0o666, may_replace=True)


def creating(path: PathLike) -> contextlib.AbstractContextManager[int]:
    """As `replacing`, but it ends with OverwriteError if a file has that name by then."""
    return appearing(_target_of(path), 0o666, may_replace=False)


def _target_of(path: PathLike) -> Path:
    _require_path(path)
    if os.path.exists(path) and not os.path.isfile(path):
        kind = "a folder" if os.path.isdir(path) else "a pipe or a device"
        raise IsADirectoryError(f"{path} is {kind}, and not a regular file")
    return Path(os.path.realpath(path))


def require_replaceable(path: PathLike, start: bytes, kind: str) -> None:
    """Only an empty file is, or one of the same `kind`, which begins with `start`."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            found = file.read(64)
        if found and start not in found:
            raise OverwriteError(f"{path} exists and is not {kind}, so it is not overwritten")


class MappedOutput:
    def __init__(self, descriptor: int, size: int) -> None:
        # Reserved first: on a full disk, a write to a mapped hole would kill the process with SIGBUS.
        if sys.platform == "linux":
            os.posix_fallocate(descriptor, 0, size)
        else:
            for start in range(0, size, 2**20):
                os.write(descriptor, bytes(min(2**20, size - start)))
        self._descriptor = descriptor
        self._map = mmap.mmap(descriptor, size)
        self.view = memoryview(self._map)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def prepare(self, start: int, stop: int) -> None:
        if sys.platform == "linux":  # one call in place of a fault for each page
            start -= start % mmap.PAGESIZE
            advise(self._address + start, stop - start, _MADV_POPULATE_WRITE)

    def release(self, start: int, stop: int) -> None:
        """Unmaps a finished range, and has the disk start on it while the rest is encrypted."""
        if sys.platform == "linux":
            start -= start % mmap.PAGESIZE
            advise(self._address + start, stop - start, mmap.MADV_DONTNEED)
            os.posix_fadvise(self._descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self.view.release()
        self._map.close()
