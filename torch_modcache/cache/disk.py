"""The disk cache: one verified file for each entry. It sees only names and bytes."""

import contextlib
import hashlib
import json
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import humanfriendly
import platformdirs

FOLDER_VARIABLE = "TORCH_MODCACHE_DIR"
LIMIT_VARIABLE = "TORCH_MODCACHE_MAX_SIZE"
DEFAULT_LIMIT = "5GB"

_MAGIC = b"modcache entry 1\n"
_CHECKSUM_BYTES = 32
ENTRY_NAME = re.compile(r"(plan|code)(-[0-9a-f]+)+")
_PARTIAL_PREFIX = ".modcache-partial-"
_ABANDONED_AFTER_SECONDS = 600


class Entry(NamedTuple):
    header: dict[str, Any]
    payload: bytes


class Listing(NamedTuple):
    name: str
    size: int
    last_used: float


def default_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("torch-modcache"))


def parse_size(text: str) -> int:
    try:
        return humanfriendly.parse_size(text)
    except humanfriendly.InvalidSize:
        raise ValueError(f"{text!r} is not a size; write one like 500MB or 2GiB") from None


def configured_limit() -> int:
    try:
        return parse_size(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT)
    except ValueError as error:
        raise ValueError(f"{LIMIT_VARIABLE}: {error}") from None


def encode_entry(name: str, entry: Entry) -> bytes:
    body = json.dumps(entry.header).encode() + b"\n" + entry.payload
    return _MAGIC + _checksum(name, body) + body


def decode_entry(name: str, data: bytes) -> Entry | None:
    start = len(_MAGIC) + _CHECKSUM_BYTES
    body = data[start:]
    if data[:start] != _MAGIC + _checksum(name, body):
        return None
    header, _, payload = body.partition(b"\n")
    return Entry(json.loads(header), payload)


def _checksum(name: str, body: bytes) -> bytes:
    # The name is covered so that an entry copied over another is noticed.
    return hashlib.sha256(name.encode() + b"\n" + body).digest()


class DiskStore:
    """Trouble with the folder never raises: it is a miss, and a call to `on_problem`."""

    def __init__(self, folder: Path, limit: int, on_problem: Callable[[str], None] = lambda message: None) -> None:
        self.folder, self.limit = Path(os.path.abspath(os.path.expanduser(folder))), limit
        self.url: str | None = None  # of a shared tier
        self.fetched: set[str] = set()  # the entries that came from there
        self._on_problem = on_problem

    def local(self) -> "DiskStore":
        """The same folder with no shared tier behind it."""
        return DiskStore(self.folder, self.limit, self._on_problem)

    def get(self, name: str, touch: bool = True) -> Entry | None:
        path = self.folder / name
        try:
            self._require_private_folder()
            # Without O_NONBLOCK, opening a pipe of that name would wait for ever.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                # Entries hold native code. Checking the open file leaves no moment to swap it.
                _require_private(path, os.fstat(file.fileno()), stat.S_IWGRP | stat.S_IWOTH)
                entry = decode_entry(name, file.read() or b"")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._on_problem(f"the cache cannot be read: {error}")
            return None
        with contextlib.suppress(OSError):  # a read-only cache still serves
            if entry is None:
                self._on_problem(f"the cache entry {path} is damaged and will be rebuilt")
                path.unlink()
            elif touch:
                now = time.time_ns()  # finer than the file system's own clock
                os.utime(path, ns=(now, now))
        return entry

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def put(self, name: str, entry: Entry) -> None:
        data = encode_entry(name, entry)
        if len(data) > self.limit:
            self._on_problem(f"an entry of {len(data)} bytes does not fit in the cache; raise {LIMIT_VARIABLE}")
            return
        try:
            self._create()
            self._write(name, data, 0o600)
            self.prune(self.limit, keep=name)
        except OSError as error:
            self._on_problem(f"the cache in {self.folder} cannot be written: {error}")

    def amend(self, name: str, entry: Entry) -> None:
        """Adds what has been learned to an entry on this disk. If that fails, a later process only learns it again."""
        with contextlib.suppress(OSError):
            self._require_private_folder()
            mode = stat.S_IMODE((self.folder / name).stat().st_mode) & 0o644
            self._write(name, encode_entry(name, entry), mode)

    def _write(self, name: str, data: bytes, mode: int) -> None:
        descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL_PREFIX, dir=self.folder)
        try:
            # No fsync: an entry torn by a power cut fails its checksum.
            with open(descriptor, "wb") as file:
                file.write(data)
            os.chmod(partial, mode)
            os.replace(partial, self.folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)

    def names(self, prefix: str) -> list[str]:
        """Most recently used first."""
        with contextlib.suppress(OSError):
            return [listing.name for listing in self.listings(prefix)]
        return []

    def shared_entries(self, prefix: str, known: Container[str], most: int) -> Iterator[tuple[str, Entry]]:
        """Those of a shared tier, with their names. `prefix` is a name without its last part."""
        return iter(())

    def prune(self, limit: int, keep: str = "") -> list[Listing]:
        """Removes the least recently used entries until the rest fit, and returns them."""
        for partial in self.folder.glob(f"{_PARTIAL_PREFIX}*"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    partial.unlink()
        total, removed = 0, []
        for listing in sorted(self.listings(), key=lambda listing: listing.name != keep):
            total += listing.size
            if total > limit or not limit:
                (self.folder / listing.name).unlink(missing_ok=True)
                removed.append(listing)
        return removed

    @contextlib.contextmanager
    def lock(self, name: str, seconds: float) -> Iterator[None]:
        """Keeps other processes from building the same entry. Without the lock, work is only done twice."""
        import filelock  # slow to import, and a warm start takes no lock

        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError
                self._create()
                (self.folder / "locks").mkdir(mode=0o700, exist_ok=True)
                # Entries share 256 locks, so lock files never pile up. The system frees a dead holder's lock.
                held.enter_context(filelock.FileLock(self.folder / "locks" / name[-2:], timeout=seconds, mode=0o600))
            yield

    def _create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._require_private_folder()

    def _require_private_folder(self) -> None:
        if not hasattr(os, "geteuid"):
            raise PermissionError("this system cannot tell who may write to a folder, so only memory is used")
        _require_private(self.folder, self.folder.stat(), stat.S_IWOTH)

    def listings(self, prefix: str = "") -> list[Listing]:
        listings = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for file in files:
                if file.name.startswith(prefix) and ENTRY_NAME.fullmatch(file.name):
                    with contextlib.suppress(FileNotFoundError):  # evicted by another process just now
                        listings.append(Listing(file.name, file.stat().st_size, file.stat().st_mtime))
        return sorted(listings, key=lambda listing: -listing.last_used)


def _require_private(path: Path, status: os.stat_result, forbidden_bits: int) -> None:
    # Root is trusted, so that a cache baked into a container image serves any user.
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & forbidden_bits:
        raise PermissionError(f"another user can write to {path}; use a folder of your own, with mode 700")
