"""The code inside a packed model, and which of it fits this host."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch_modcache.backends import BaseBackend, host, resolve_backend
from torch_modcache.backends.inductor.backend import REVISION_PART
from torch_modcache.cache.disk import Entry
from torch_modcache.cache.verdict import Verdict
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
_OF_TORCH = ("torch version", "torch build")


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
                    ours = request.key_for(backend).parts
                    if any(entry.header["parts"].get(name) != ours.get(name) for name in _OF_TORCH):
                        # On another build of torch, its first call is compared again.
                        entry = replace(Verdict.of(entry), agreed_in_a_call=False).attached_to(entry)
                    yield Candidate(backend, entry, ", ".join(_differences(item, ours)))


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


def _release(version: str) -> str:
    """Such as 2.13 for 2.13.1+cpu. A nightly build is a release of its own."""
    found = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version)
    return found[1] if found else version


def _differences(item: dict[str, Any], ours: dict[str, str]) -> list[str]:
    parts = item["header"]["parts"]
    if parts.get(REVISION_PART) != ours.get(REVISION_PART):
        return ["another release of torch-modcache made it, so the vendor should pack the model again"]
    differences = [name for name in changed_parts(parts, ours) if name not in _LOOSE_PARTS]
    # Code for the CPU calls torch only through its C interface, which patch releases and builds of one release share.
    if item["target"] == "cpu" and _release(parts["torch version"]) == _release(ours["torch version"]):
        differences = [name for name in differences if name not in _OF_TORCH]
    if "CPU features" in parts:
        # Elsewhere a library cannot be loaded without writing it to a file.
        if item["platform"] != sys.platform or sys.platform != "linux":
            differences.append("operating system")
        if not set(item["cpu"]) <= set(host.cpu_flags()):
            differences.append("CPU features")
    return differences
