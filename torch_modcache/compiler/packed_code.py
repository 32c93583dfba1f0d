"""The programs and code inside a packed model, and which of them fit this host."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_modcache.backends import BaseBackend, host, resolve_backend
from torch_modcache.backends.inductor.backend import REVISION_PART
from torch_modcache.backends.native import NativeBackend
from torch_modcache.cache.disk import Entry
from torch_modcache.compiler.request import CodeRequest
from torch_modcache.digests import changed_parts, digest_json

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
    programs: list[dict[str, Any]]
    code: list[dict[str, Any]]  # only that for other devices is used, though earlier versions have some for the CPU
    data: memoryview
    may_write_files: bool

    def candidates(self, request: CodeRequest) -> Iterator[Candidate]:
        return self._programs_for(request) if request.device.target == "cpu" else self._code_for(request)

    def _programs_for(self, request: CodeRequest) -> Iterator[Candidate]:
        """They come with no verdict, so the first call compares each with this torch, on this processor."""
        backend = resolve_backend(NativeBackend.name)
        for item in self.programs:
            if item["graph"] == request.subgraph.graph and _has_frozen_weights(request, item["preparation"]):
                parts = {
                    "graph": item["graph"],
                    "back end": backend.name,
                    "preparation": digest_json(item["preparation"]),
                }
                header = {"parts": parts, "conditions": [], "preparation": item["preparation"]}
                yield Candidate(backend, Entry(header, self._bytes_of(item)), backend.unavailable("cpu") or "")

    def _code_for(self, request: CodeRequest) -> Iterator[Candidate]:
        for item in self.code:
            if _is_for(item, request):
                entry = Entry(item["header"], self._bytes_of(item))
                name = entry.header["parts"]["back end"]
                try:
                    backend = resolve_backend(name)
                except ValueError:
                    yield Candidate(None, entry, f"the back end {name}")
                else:
                    yield Candidate(backend, entry, ", ".join(_differences(item, request.key_for(backend).parts)))

    def _bytes_of(self, item: dict[str, Any]) -> bytes:
        return bytes(self.data[item["start"] : item["stop"]])


def _has_frozen_weights(request: CodeRequest, preparation: dict[str, Any] | None) -> bool:
    """Another subgraph may have the same graph, with other arguments as its weights."""
    return preparation is None or set(request.frozen).issuperset(preparation["reads"])


def _is_for(item: dict[str, Any], request: CodeRequest) -> bool:
    parts = item["header"]["parts"]
    return (
        parts["graph"] == request.subgraph.graph
        and item["target"] == request.device.target
        and parts["range of sizes"] == request.size_range
        and _has_frozen_weights(request, item["header"].get("preparation"))
    )


def _differences(item: dict[str, Any], ours: dict[str, str]) -> list[str]:
    parts = item["header"]["parts"]
    if parts.get(REVISION_PART) != ours.get(REVISION_PART):
        return ["another release of torch-modcache made it, so the vendor should pack the model again"]
    differences = [name for name in changed_parts(parts, ours) if name not in _LOOSE_PARTS]
    if "CPU features" in parts:  # a GPU's code has a part that runs on the host
        # Elsewhere a library cannot be loaded without writing it to a file.
        if item["platform"] != sys.platform or sys.platform != "linux":
            differences.append("operating system")
        if not set(item["cpu"]) <= set(host.cpu_flags()):
            differences.append("CPU features")
    return differences
