"""Which of the package's own files are part of a key, so that an entry misses once the code that made it has changed.

A file counts unless it is listed here. So a file that is new, or has moved, can only cause a needless miss.
"""

from collections.abc import Collection, Iterator
from importlib import resources
from importlib.resources.abc import Traversable

from torch_modcache.digests import digest, digest_json

_NO_SAY_IN_EITHER = ("__main__.py", "cli", "cpp", "demo", "packing", "selftest", "serving", "testing.py")
# In which plan a call leads to, or in whether that plan is trusted. Back ends have one, since they say where to cut.
NO_SAY_IN_PLANS = (*_NO_SAY_IN_EITHER, "native/src")
# In which code a graph leads to, or in the verdict on that code.
NO_SAY_IN_CODE = (*_NO_SAY_IN_EITHER, "capture", "dispatch", "generation", "partial", "planning", "wrapper")

_SOURCE_SUFFIXES = (".py", ".pyc", ".cpp", ".h")


def source_digest(left_out: Collection[str]) -> str:
    """Call it on import. Later, an upgrade may have replaced the files that this process runs."""
    return digest_json({path: digest(file.read_bytes()) for path, file in source_files(left_out).items()})


def source_files(left_out: Collection[str]) -> dict[str, Traversable]:
    """By their paths in the package."""
    return dict(_files_in(resources.files("torch_modcache"), "", left_out))


def _files_in(folder: Traversable, prefix: str, left_out: Collection[str]) -> Iterator[tuple[str, Traversable]]:
    for child in folder.iterdir():
        path = prefix + child.name
        if path in left_out or child.name == "__pycache__":
            continue
        if child.is_dir():
            yield from _files_in(child, f"{path}/", left_out)
        elif child.name.endswith(_SOURCE_SUFFIXES):
            yield path, child
