"""How long a subgraph has taken on each back end, on this kind of host. It never goes to a shared tier."""

import time
from typing import NamedTuple

from torch_modcache.cache import memory
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.digests import Parts, digest_json


class Measurement(NamedTuple):
    seconds: dict[str, float]  # by back end. A rival whose code has differed from torch is left out.
    time: float  # when it was made, in seconds since the epoch


def recall(store: DiskStore | None, parts: Parts) -> Measurement | None:
    name = _name(parts)
    entry = store.local().get(name) if store else None
    header = entry.header if entry else memory.backend_choices.get(name)
    return Measurement(header["seconds"], header["time"]) if header else None


def keep(store: DiskStore | None, parts: Parts, seconds: dict[str, float]) -> None:
    header = {"label": "timing of back ends", "parts": parts, "seconds": seconds, "time": time.time()}
    memory.backend_choices.put(_name(parts), header)
    if store:
        store.local().put(_name(parts), Entry(header, b""))


def _name(parts: Parts) -> str:
    return f"plan-1-{digest_json(parts)}"
