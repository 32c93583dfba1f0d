"""Keys are made of named parts, so that a miss can name the part that changed."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

Parts = Mapping[str, str]


def digest(data: str | bytes | memoryview) -> str:
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()[:32]


def digest_json(data: Any) -> str:
    return digest(json.dumps(data, sort_keys=True, separators=(",", ":")))


def changed_parts(old: Parts, new: Parts) -> list[str]:
    return [name for name in {**new, **old} if old.get(name) != new.get(name)]
