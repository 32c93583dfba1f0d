"""Keeps transformers from advising the user about calls that the user never made."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch_modcache.huggingface import LOGGER


@contextmanager
def advice_dropped() -> Iterator[None]:
    """In this thread. The loggers' levels stay as they are, since guards watch those."""
    thread, handlers = threading.get_ident(), list(logging.getLogger(LOGGER).handlers)

    def is_kept(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno >= logging.ERROR

    for handler in handlers:
        handler.addFilter(is_kept)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_kept)
