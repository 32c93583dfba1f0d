"""Keeps the tracebacks and graph-break messages that torch logs while it traces for us off stderr."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Torch gives these handlers of their own, and what lies below them passes its records up.
_LOGGERS_WITH_HANDLERS = (
    *("torch", "torch._dynamo", "torch._subclasses.fake_tensor", "torch._functorch"),
    *("torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording", "torch.fx.experimental.sym_node"),
)
_TRACERS = ("torch._dynamo", "torch._subclasses", "torch._functorch", "torch.fx")


class _Thread(threading.local):
    is_quiet = False


_thread = _Thread()


def _lets_through(record: logging.LogRecord) -> bool:
    return not (_thread.is_quiet and record.name.startswith(_TRACERS))


@contextmanager
def tracer_logs_dropped() -> Iterator[None]:
    """In this thread only, and not for somebody who has asked for them with TORCH_LOGS."""
    for name in _LOGGERS_WITH_HANDLERS:
        for handler in logging.getLogger(name).handlers:
            handler.addFilter(_lets_through)
    outer, _thread.is_quiet = _thread.is_quiet, "TORCH_LOGS" not in os.environ
    try:
        yield
    finally:
        _thread.is_quiet = outer
