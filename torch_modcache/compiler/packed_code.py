"""The code inside a packed model, and which of it fits this host."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_modcache.backends import BaseBackend, host, resolve_backend
from torch_modcache.cache.disk import Entry
from torch_modcache.compiler.request import CodeRequest
from torch_modcache.digests import changed_parts

# A host may have more CPU features, newer system libraries, and its own name for a device. If a library is too old,
# loading fails. Code from an earlier release is compared with torch on its first call, like any other.
_LOOSE_PARTS = (
    "code generator",
    "CPU features",
    "operating system",
    "C++ library",
    "device",
    "frozen weights",
    "graph",
)


class Candidate(NamedTuple):
    backend: BaseBackend | None
    entry: Entry
    obstacle: str  # what keeps it from running here, or ""


@dataclass(frozen=True)
class PackedCode:
    index: list[dict[str, Any]]
    data: memoryview
    may_write_files: bool

    def candidates(self, request: CodeRequest) -> Iterator[Candidate]:
        for item in self.index:
            if _is_for(item, request):
                entry = Entry(item["header"], bytes(self.data[item["start"] : item["stop"]]))
                name = entry.header["parts"]["back end"]
                try:
                    backend = resolve_backend(name)
                except ValueError:
                    yield Candidate(None, entry, f"the back end {name}")
                else:
                    yield Candidate(backend, entry, ", ".join(_differences(item, request.key_for(backend).parts)))


def _is_for(item: dict[str, Any], request: CodeRequest) -> bool:
    parts = item["header"]["parts"]
    # Another subgraph may have the same graph, with other arguments as its weights.
    prepared = item["header"].get("preparation", {}).get("reads", ())
    return (
        parts["graph"] == request.subgraph.graph
        and item["target"] == request.device.target
        and parts["range of sizes"] == request.size_range
        and set(request.frozen).issuperset(prepared)
    )


def _differences(item: dict[str, Any], ours: dict[str, str]) -> list[str]:
    parts = item["header"]["parts"]
    differences = [name for name in changed_parts(parts, ours) if name not in _LOOSE_PARTS]
    if "CPU features" in parts:
        # Elsewhere a library cannot be loaded without writing it to a file.
        if item["platform"] != sys.platform or sys.platform != "linux":
            differences.append("operating system")
        if not set(item["cpu"]) <= set(host.cpu_flags()):
            differences.append("CPU features")
    return differences
