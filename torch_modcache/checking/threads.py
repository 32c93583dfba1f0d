"""Runs code on a chosen number of threads, whatever the machine has, and without a change that other threads see."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from functools import cache

import torch

from torch_modcache import internals

# Two share most sizes evenly, and three do not.
THREAD_COUNTS = (3, 1, 2)


@contextlib.contextmanager
def on_threads(count: int) -> Iterator[None]:
    usual, set_count = torch.get_num_threads(), _setter_for_this_thread()
    set_count(count)
    try:
        yield
    finally:
        set_count(usual)


@cache
def _setter_for_this_thread() -> Callable[[int], object]:
    """`torch.set_num_threads` would also set the count of every thread that computes for the first time meanwhile."""
    try:
        return ctypes.CDLL(internals.native_library).omp_set_num_threads
    except (OSError, AttributeError):  # torch was built without OpenMP, so generated code has no threads
        return lambda count: None
