"""Closes this process to debuggers and core dumps."""

import ctypes
import sys

from torch_modcache.errors import ModcacheError

_PR_SET_DUMPABLE = 4


def seal() -> None:
    """From here on, only root can trace the process or read its memory, and a crash writes no core."""
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4):
        raise ModcacheError("this system cannot keep other processes out of the server's memory")
    import resource  # which Windows lacks

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
