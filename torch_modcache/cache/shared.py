"""A tier behind the disk that a fleet shares: any store that fsspec reaches."""

import concurrent.futures
import hmac
import os
import threading
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch_modcache.cache.disk import (
    ENTRY_NAME,
    DiskStore,
    Entry,
    configured_limit,
    decode_entry,
    default_folder,
    encode_entry,
)
from torch_modcache.options import Cache

SECRET_VARIABLE = "TORCH_MODCACHE_SECRET"
TIME_LIMIT_SECONDS = 5.0
_PAUSE_SECONDS = 60
_SHORTEST_SECRET = 16
_TAG_BYTES = 32
_LARGEST_ENTRY = 2**28

Result = TypeVar("Result")

_paused_until: dict[str, float] = {}


def is_url(cache: object) -> bool:
    return isinstance(cache, str) and "://" in cache


_UNAUTHENTIC = "an entry of the shared cache is damaged, or was made with another secret"


class _Unauthentic(Exception):
    pass


def open_store(cache: Cache, on_problem: Callable[[str], None]) -> DiskStore | None:
    """The store that the argument `cache` of `wrap` asks for."""
    if cache is False:
        return None
    if is_url(cache):
        return SharedStore(str(cache), default_folder(), configured_limit(), on_problem)
    return DiskStore(Path(cache or default_folder()), configured_limit(), on_problem)


class SharedStore(DiskStore):
    """Asks the shared tier only for what the disk lacks. Whoever can write there is not trusted without the secret."""

    url: str

    def __init__(
        self, url: str, folder: Path, limit: int, on_problem: Callable[[str], None] = lambda message: None
    ) -> None:
        import fsspec

        super().__init__(folder, limit, on_problem)
        self.url, self._secret = url, os.fsencode(os.environ.get(SECRET_VARIABLE, "").strip())
        if len(self._secret) < _SHORTEST_SECRET:
            raise ValueError(
                f"a shared cache holds native code, so it needs a secret that the fleet shares: set {SECRET_VARIABLE} "
                f"to at least {_SHORTEST_SECRET} random characters"
            )
        self._scheme = url.rpartition("::")[2].partition("://")[0]
        if self._scheme not in fsspec.available_protocols():
            raise ValueError(f"cache: fsspec knows no store of the kind {self._scheme}://")

    def get(self, name: str, touch: bool = True) -> Entry | None:
        if entry := super().get(name, touch):
            return entry
        try:
            return self._fetch(name)
        except _Unauthentic:
            self._on_problem(_UNAUTHENTIC)
            return None

    def shared_entries(self, prefix: str, known: Container[str], most: int) -> Iterator[tuple[str, Entry]]:
        """A bad entry is reported only if the caller goes on to the end, since a good one may have taken its place."""
        any_is_bad = False
        for name in self._names_there(prefix)[:most]:
            try:
                if name not in known and (entry := self._fetch(name)):
                    yield name, entry
            except _Unauthentic:
                any_is_bad = True
        if any_is_bad:
            self._on_problem(_UNAUTHENTIC)

    def _fetch(self, name: str) -> Entry | None:
        def download(files: Any, root: str) -> bytes:
            return bytes(files.cat_file(path)) if files.size(path := _path(root, name)) <= _LARGEST_ENTRY else b""

        data = self._ask(download)
        if data is None:
            return None
        tag, body = data[:_TAG_BYTES], data[_TAG_BYTES:]
        if not hmac.compare_digest(tag, self._tag(name, body)) or not (entry := decode_entry(name, body)):
            raise _Unauthentic
        super().put(name, entry)
        self.fetched.add(name)
        return entry

    def put(self, name: str, entry: Entry) -> None:
        super().put(name, entry)
        body = encode_entry(name, entry)

        def upload(files: Any, root: str) -> None:
            path, data = _path(root, name), self._tag(name, body) + body
            if "s3" not in files.protocol:  # there, this would make a bucket
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
            files.pipe_file(path, data)

        self._ask(upload, absence_is_a_miss=False)

    def _names_there(self, prefix: str) -> list[str]:
        def listing(files: Any, root: str) -> list[str]:
            files.invalidate_cache()
            return list(files.ls(_path(root, prefix).rstrip("/"), detail=False))

        names = (prefix + path.rpartition("/")[2] for path in self._ask(listing) or ())
        return list(filter(ENTRY_NAME.fullmatch, names))

    def _tag(self, name: str, body: bytes) -> bytes:
        return hmac.digest(self._secret, f"modcache shared entry\n{name}\n".encode() + body, "sha256")

    def _ask(self, request: Callable[[Any, str], Result], absence_is_a_miss: bool = True) -> Result | None:
        if time.monotonic() < _paused_until.get(self.url, 0):
            return None
        import fsspec

        answer: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            try:
                answer.set_result(request(*fsspec.url_to_fs(self.url)))
            except Exception as error:
                answer.set_exception(error)

        try:
            fsspec.get_filesystem_class(self._scheme)  # the import is no part of the store's time
            threading.Thread(target=run, name="modcache shared cache", daemon=True).start()
            return answer.result(TIME_LIMIT_SECONDS)
        except Exception as error:
            if not (absence_is_a_miss and isinstance(error, FileNotFoundError)):
                _paused_until[self.url] = time.monotonic() + _PAUSE_SECONDS
                # Other errors can repeat the URL, which may hold a password.
                cause = error if isinstance(error, ImportError) else type(error).__name__
                self._on_problem(f"the shared cache is left alone for {_PAUSE_SECONDS} s: {cause}")
            return None


def _path(root: str, name: str) -> str:
    """Entries that are looked for together share a folder."""
    return "/".join([root.rstrip("/"), *name.rsplit("-", 1)])
