"""How many compilers fit in the cores and the memory that this process is allowed, as in a container."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_BYTES_FOR_A_COMPILER = 600 * 10**6
_MOST_CORES = 8


def jobs_at_once(root: Path = Path("/")) -> int:
    """One job generates code, which is Python, while each of the others waits for a C++ compiler."""
    return max(1, min(min(usable_cores(root), _MOST_CORES) + 1, spare_memory(root) // _BYTES_FOR_A_COMPILER))


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # else "max" or -1
            quota, period = map(int, words)
            cores = min(cores, math.ceil(quota / period))
    return cores


def spare_memory(root: Path = Path("/")) -> int:
    """In bytes. Cached files count as spare, since the system gives them up."""
    available = _number_after("MemAvailable:", root / "proc/meminfo") * 1024
    spare = available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _control_groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            used = _number_after("anon", group / "memory.stat") or _number_after("total_rss", group / "memory.stat")
            spare = min(spare, int(limit[0]) - used)
    return spare


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in version 1 or 2. A limit on any of them binds."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _number_after(name: str, file: Path) -> int:
    words = _words(file)
    return int(words[words.index(name) + 1]) if name in words else 0


def _words(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return file.read_text().split()
    return []
