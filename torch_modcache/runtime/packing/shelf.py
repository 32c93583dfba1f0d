"""The code inside a packed model, and which of it fits this host."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch_modcache.backends import Backend, find_backend, host
from torch_modcache.cache.compiled import code_parts
from torch_modcache.cache.keys import changed_parts
from torch_modcache.cache.store import Entry

# Compared in their own way: a host may have more CPU features, a newer C library, and its own name for a device.
# Code from an earlier release is compared with torch on its first call, like any other.
_LOOSE_PARTS = ("code generator", "CPU features", "operating system", "device", "frozen weights")


@dataclass(frozen=True)
class Shelf:
    index: list[dict[str, Any]]
    data: memoryview
    may_write_files: bool

    def candidates(self, graph_digest: str, target: str, ranges: str) -> Iterator[tuple[Backend | None, Entry, str]]:
        """The packed code for a subgraph, each with what keeps it from running here, or ""."""
        for item in self.index:
            parts = item["header"]["parts"]
            if (parts["graph"], item["target"], parts["range of sizes"]) == (graph_digest, target, ranges):
                entry = Entry(item["header"], bytes(self.data[item["start"] : item["stop"]]))
                try:
                    backend = find_backend(parts["back end"])
                except ValueError:
                    yield None, entry, f"the back end {parts['back end']}"
                    continue
                ours = code_parts(graph_digest, backend.name, "", {**backend.target(target), "range of sizes": ranges})
                differences = [name for name in changed_parts(parts, ours) if name not in _LOOSE_PARTS]
                if "CPU features" in parts:
                    # Elsewhere a library cannot be loaded without writing it to a file.
                    differences += ["operating system"] * (item["platform"] != sys.platform or sys.platform != "linux")
                    differences += ["CPU features"] * (not set(item["cpu"]) <= set(host.cpu_flags()))
                yield backend, entry, ", ".join(differences)
