"""Loads a library from its bytes. It stays loaded, and holds no descriptor, for as long as its function lives."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from torch_modcache import internals
from torch_modcache.plan.graph import Function

LIBRARY = "subgraph.so"
# Lists the operators that have no C entry point. Torch's runner looks for it beside the library.
_LISTING = "subgraph.json"

_load_numbers = count()


def load(data: bytes, device: str) -> Function:
    try:
        return load_from_memory(data, device)
    except (OSError, RuntimeError):  # a sandbox may refuse to make a memory file, or to run one
        with tempfile.TemporaryDirectory(prefix="modcache-load-") as folder:
            for name, contents in _files_in(data).items():
                Path(folder, name).write_bytes(contents)
            return _open(str(Path(folder, LIBRARY)), device)


def load_from_memory(data: bytes, device: str) -> Function:
    """This loads the very bytes that were verified, and also works where every folder is mounted noexec."""
    with contextlib.ExitStack() as stack:
        paths = {name: stack.enter_context(_memory_file(contents)) for name, contents in _files_in(data).items()}
        if _LISTING not in paths:
            return _open(paths[LIBRARY], device)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="modcache-load-"))
        for name, path in paths.items():
            Path(folder, name).symlink_to(path)
        return _open(str(Path(folder, LIBRARY)), device)


def _files_in(data: bytes) -> dict[str, bytes]:
    listing, _, library = data.partition(b"\n")
    return {LIBRARY: library} if listing == b"null" else {LIBRARY: library, _LISTING: listing}


def _open(path: str, device: str) -> Function:
    if device == "cpu":
        runner = internals.aoti.AOTIModelContainerRunnerCpu(path, 1)
    else:
        runner = internals.aoti.AOTIModelContainerRunnerCuda(path, 1, device)
    function: Function = runner.run
    return function


@contextlib.contextmanager
def _memory_file(contents: bytes) -> Iterator[str]:
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no memory files")
    with open(os.memfd_create("modcache"), "wb") as file:
        file.write(contents)
        file.flush()
        # dlopen knows a library by the text of its path, and descriptors' numbers are used again. So each load
        # spells the same path in a way of its own.
        spelling = "".join("./" if bit == "0" else ".//" for bit in f"{next(_load_numbers):b}")
        yield f"/proc/self/fd/{spelling}{file.fileno()}"
