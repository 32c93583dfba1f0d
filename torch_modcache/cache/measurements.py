"""What has been timed on this host. A compile job lends its cache folder for that."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch_modcache.cache import memory
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.digests import Parts, digest_json

_store: ContextVar[DiskStore | None] = ContextVar("store", default=None)


@contextmanager
def kept_in(store: DiskStore | None) -> Iterator[None]:
    token = _store.set(store and store.local())
    try:
        yield
    finally:
        _store.reset(token)


def recall(parts: Parts) -> dict[str, float] | None:
    name, store = _name(parts), _store.get()
    entry = store.get(name) if store else None
    return entry.header["seconds"] if entry else memory.backend_choices.get(name)


def keep(parts: Parts, seconds: dict[str, float]) -> None:
    memory.backend_choices.put(_name(parts), seconds)
    if store := _store.get():
        store.put(
            _name(parts), Entry({"label": f"timing of {parts['contest']}", "parts": parts, "seconds": seconds}, b"")
        )


def _name(parts: Parts) -> str:
    return f"plan-1-{digest_json(parts)}"
