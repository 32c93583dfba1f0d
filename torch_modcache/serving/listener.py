"""The socket on which a server listens."""

import contextlib
import os
import socket
import stat

from torch_modcache.errors import ModcacheError
from torch_modcache.serving.addresses import Address


class Listener:
    def __init__(self, address: Address) -> None:
        if address.path:
            self.socket, self.address = _bound_to(address.path), address
            self._file = os.lstat(address.path)
        else:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            self.socket = socket.create_server((address.host, address.port), family=family)
            self.address = address._replace(port=self.socket.getsockname()[1])

    def give_up_the_path(self) -> None:
        """While it still listens. Afterwards, the path may be that of the next server."""
        with contextlib.suppress(FileNotFoundError):
            if self.address.path and os.path.samestat(self._file, os.lstat(self.address.path)):
                os.unlink(self.address.path)


def _bound_to(path: str) -> socket.socket:
    if os.path.lexists(path):
        with socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(os.lstat(path).st_mode) or not probe.connect_ex(path):
                raise ModcacheError(f"{path} is a file, or another server listens there")
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    # Callers are other users, as at a local port. The folder's permissions can narrow that.
    mask = os.umask(0o111)
    try:
        listener.bind(path)
    finally:
        os.umask(mask)
    return listener
