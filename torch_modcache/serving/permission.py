"""Whether a running server may still answer."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

from torch_modcache.encryption.container import Opened, require_in_force
from torch_modcache.encryption.keys import VerifyKey
from torch_modcache.encryption.licenses import License
from torch_modcache.errors import ExpiredError, ModcacheError

logger = logging.getLogger("torch_modcache.server")


class Permission:
    def __init__(self, opened: Opened, keys: list[Any], trusted: list[VerifyKey] | None, path: Path | None) -> None:
        """`path` is that of the licence, if there is one."""
        self._header, self._license, self._keys, self._path = opened.header, opened.license, keys, path
        self._trusted, self._clock = trusted, opened.clock
        self._seen: Any = None
        self._latest: License | None = None  # the last one read that is genuine, whatever its dates

    def require(self) -> None:
        """Raises ExpiredError. It looks at the licence's file each time, which takes microseconds."""
        now = self._clock.now()
        require_in_force(self._header.terms, now)
        if self._license and self._path:
            self._read_if_changed(self._path, now)
            if (latest := self._latest) and latest is not self._license:
                with contextlib.suppress(ExpiredError):  # a clock that lags may yet be set right
                    latest.require_in_force(now)
                    self._license = latest
            self._license.require_in_force(now)

    def _read_if_changed(self, path: Path, now: int) -> None:
        """A file that is missing, half written or not valid changes nothing."""
        try:
            status = os.stat(path)
        except OSError:
            return
        if self._seen == (state := (status.st_ino, status.st_size, status.st_ctime_ns)):
            return
        self._seen = state
        try:
            renewed = License.read(path)
            renewed.require_issued_for(self._header, self._trusted)
            self._header.require_intact(renewed.file_key(self._keys))
            self._latest = renewed
            renewed.require_in_force(now)
        except (ModcacheError, OSError) as error:
            logger.warning("the new licence is not used: %s", error)
