"""Builds that have failed on this host, so that later processes go straight to the next back end."""

import os
import shutil
import time

from torch_modcache.cache import memory
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.digests import Parts, digest_json

# Not every cause can be seen from here, so the build is tried again after this long.
_SECONDS_REMEMBERED = 24 * 3600
_SETTINGS = ("PATH", "CC", "CUDA_HOME", "CUDA_PATH", "LIBRARY_PATH", "CPATH")
_PASSING_CAUSES = (
    *("out of memory", "allocate memory", "memory exhausted", "memoryerror", "bad_alloc", "busy or unavailable"),
    *("no space", "is full", "time limit", "killed", "ended with status -"),
)


def recall(store: DiskStore | None, parts: Parts) -> str | None:
    """Why the code with these key parts could not be built, if that is still to be expected."""
    name = _name(parts)
    entry = store.local().get(name) if store else None
    header = entry.header if entry else memory.backend_choices.get(name)
    return header["reason"] if header and time.time() - header["time"] < _SECONDS_REMEMBERED else None


def keep(store: DiskStore | None, parts: Parts, reason: str) -> None:
    if any(cause in reason.lower() for cause in _PASSING_CAUSES):
        return
    header = {"label": f"failure of {parts['back end']}", "parts": parts, "reason": reason, "time": time.time()}
    memory.backend_choices.put(_name(parts), header)
    if store:
        store.local().put(_name(parts), Entry(header, b""))


def _name(parts: Parts) -> str:
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    tools = [compiler, compiler and os.stat(compiler).st_mtime_ns, *map(os.environ.get, _SETTINGS)]
    return f"plan-2-{digest_json([parts, tools])}"
