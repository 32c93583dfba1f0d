"""Keeps the tracebacks and graph-break messages that torch logs while it traces for us off stderr."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch_modcache import internals
from torch_modcache.packages import Packages

_TRACERS = Packages(*internals.TRACING_PACKAGES)


class _Thread(threading.local):
    is_quiet = False


_thread = _Thread()


def _lets_through(record: logging.LogRecord) -> bool:
    return not (_thread.is_quiet and record.name in _TRACERS)


@contextmanager
def tracer_logs_dropped() -> Iterator[None]:
    """In this thread only, and not for somebody who has asked for them with TORCH_LOGS."""
    for name in internals.LOGGERS_WITH_HANDLERS:
        for handler in logging.getLogger(name).handlers:
            handler.addFilter(_lets_through)
    outer, _thread.is_quiet = _thread.is_quiet, "TORCH_LOGS" not in os.environ
    try:
        yield
    finally:
        _thread.is_quiet = outer
