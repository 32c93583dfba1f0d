"""Writes a file so that it appears whole or not at all, and leaves nothing behind if the process is killed."""

import contextlib
import glob
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

import filelock

from torch_modcache.errors import OverwriteError


@contextlib.contextmanager
def appearing(target: Path, mode: int, may_replace: bool) -> Iterator[int]:
    """A descriptor of a new file, which gets its name once it is on disk."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent} to write {target.name} in")
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        descriptor, has_name = os.open(target.parent, os.O_RDWR | os.O_TMPFILE, mode), False
    except (OSError, AttributeError):  # as on NFS
        _remove_abandoned(target)
        descriptor, has_name = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), True
    try:
        with filelock.FileLock(f"{partial}.lock") if has_name else contextlib.nullcontext():
            if may_replace and target.exists():
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
            yield descriptor
            os.fsync(descriptor)
            try:
                if not has_name:
                    # With a folder's descriptor, Python calls linkat, which alone follows the link.
                    os.link(f"/proc/self/fd/{descriptor}", partial if may_replace else target, src_dir_fd=descriptor)
                elif not may_replace:
                    os.close(os.open(target, os.O_CREAT | os.O_EXCL, mode))
            except FileExistsError:
                raise OverwriteError(f"{target} has been made meanwhile, and is not overwritten") from None
            if has_name or may_replace:
                os.replace(partial, target)
    finally:
        os.close(descriptor)
        _remove(partial)


def _remove_abandoned(target: Path) -> None:
    for lock in target.parent.glob(f".{glob.escape(target.name[:100])}.*.partial.lock"):
        with contextlib.suppress(OSError), filelock.FileLock(lock, timeout=0):
            _remove(lock.with_suffix(""))


def _remove(partial: Path) -> None:
    for path in (partial, Path(f"{partial}.lock")):
        path.unlink(missing_ok=True)
