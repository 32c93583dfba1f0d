"""Whether a running server may still answer."""

import logging
import os
from pathlib import Path
from typing import Any

from torch_modcache.encryption.container import Opened, require_unexpired
from torch_modcache.encryption.keys import VerifyKey
from torch_modcache.encryption.licenses import License
from torch_modcache.errors import ModcacheError

logger = logging.getLogger("torch_modcache")


class Permission:
    def __init__(self, opened: Opened, keys: list[Any], trusted: list[VerifyKey] | None, path: Path | None) -> None:
        """`path` is that of the licence, if there is one."""
        self._header, self._license, self._keys, self._path = opened.header, opened.license, keys, path
        self._signers = trusted or (opened.license and [VerifyKey(opened.license.signer)])
        self._seen: Any = None

    def require(self) -> None:
        """Raises ExpiredError. It looks at the licence's file each time, which takes microseconds."""
        require_unexpired(self._header.terms)
        if self._license and self._path:
            self._renew(self._path)
            self._license.require_unexpired()

    def _renew(self, path: Path) -> None:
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
            renewed.require_valid_for(self._header.terms, self._signers or None)
            self._header.require_intact(renewed.file_key(self._keys))
        except (ModcacheError, OSError) as error:
            logger.warning("the new licence is not used: %s", error)
        else:
            self._license = renewed
