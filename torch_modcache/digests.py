"""Keys are made of named parts, so that a miss can name the part that changed."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from importlib import resources
from importlib.resources.abc import Traversable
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


def source_digest(*names: str) -> str:
    """Of these files and folders of the package, so that a key changes with the code that makes its entry.

    Call it on import. Later, an upgrade may have replaced the files that this process runs.
    """
    root = resources.files("torch_modcache")
    return digest_json([digest(file.read_bytes()) for name in names for file in _source_files(root / name)])


def _source_files(place: Traversable) -> Iterator[Traversable]:
    if place.is_dir() and place.name != "__pycache__":
        for child in sorted(place.iterdir(), key=lambda child: child.name):
            yield from _source_files(child)
    elif place.name.endswith((".py", ".pyc", ".cpp", ".h")) and place.is_file():
        yield place
