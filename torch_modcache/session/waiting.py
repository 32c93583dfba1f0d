"""Waits for builds, and says so: in the log, and with a progress bar where somebody is watching."""

import concurrent.futures
import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch_modcache.compiler import process
from torch_modcache.reporting.journal import SECONDS_BEFORE_A_WAIT_IS_LOGGED, logger

_REDRAW_SECONDS = 0.5
_SECONDS_BETWEEN_MESSAGES = 60


def wait_for(
    awaited: Callable[[], list[Future[Any]]], activity: str = "compiling", may_show_progress: bool = True
) -> None:
    """`awaited` is asked again and again, because one build can lead to another."""
    if pending := set(awaited()):
        with process.awaited():
            _wait(pending, awaited, activity, may_show_progress)


def _wait(
    pending: set[Future[Any]], awaited: Callable[[], list[Future[Any]]], activity: str, may_show_progress: bool
) -> None:
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    bar = _progress_bar(len(pending), activity) if is_watched and may_show_progress else None
    start, next_message = time.monotonic(), SECONDS_BEFORE_A_WAIT_IS_LOGGED
    try:
        while pending:
            done, _ = concurrent.futures.wait(pending, _REDRAW_SECONDS, concurrent.futures.FIRST_COMPLETED)
            pending = set(awaited())
            if pending and (waited := time.monotonic() - start) > next_message:
                next_message += _SECONDS_BETWEEN_MESSAGES
                level = logging.WARNING if bar is None else logging.INFO
                logger.log(level, "still %s after %.0f s; jobs left: %d", activity, waited, len(pending))
            if bar is not None:
                bar.total = bar.n + len(done) + len(pending)
                bar.update(len(done))
    finally:
        if bar is not None:
            bar.close()


def _progress_bar(total: int, activity: str) -> Any:
    from tqdm import tqdm

    return tqdm(total=total, desc=activity, unit="job", leave=False)
