"""Where a server listens, and the token that it may ask for."""

import ipaddress
import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

DEFAULT = "127.0.0.1:8000"
TOKEN_VARIABLE = "TORCH_MODCACHE_TOKEN"
_SHORTEST_TOKEN = 16


class Address(NamedTuple):
    path: str | None  # of a Unix socket
    host: str = "localhost"
    port: int = 0
    has_tls: bool = False

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and text[len("unix:") :]:
            return cls(os.path.expanduser(text.removeprefix("unix:")))
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            port = 443 if parts.port is None and parts.scheme == "https" else parts.port
            if parts.hostname and port is not None and parts.scheme in ("http", "https") and parts.path in ("", "/"):
                return cls(None, parts.hostname, port, parts.scheme == "https")
        except ValueError:
            pass
        raise ValueError("an address is unix:PATH or HOST:PORT")

    @property
    def is_local(self) -> bool:
        try:
            return bool(self.path) or self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return (
            f"unix:{self.path}" if self.path else f"{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"
        )


def token_from(file: Path | None) -> str | None:
    """Or from the environment."""
    text = file.expanduser().read_text("utf-8-sig", "replace") if file else os.environ.get(TOKEN_VARIABLE)
    if not (text or file):
        return None
    token = (text or "").strip()
    if len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise ValueError(f"a token is one line of at least {_SHORTEST_TOKEN} ASCII characters, saved as UTF-8")
    return token
