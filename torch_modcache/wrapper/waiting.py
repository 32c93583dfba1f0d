"""Waits for builds, with a progress bar where somebody is watching."""

import concurrent.futures
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_REDRAW_SECONDS = 0.5


def wait_for(awaited: Callable[[], list[Future[Any]]], may_show_progress: bool = True) -> None:
    """`awaited` is asked again and again, because one build can lead to another."""
    pending = set(awaited())
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    bar = _progress_bar(len(pending)) if pending and is_watched and may_show_progress else None
    try:
        while pending:
            done, _ = concurrent.futures.wait(pending, _REDRAW_SECONDS, concurrent.futures.FIRST_COMPLETED)
            pending = set(awaited())
            if bar is not None:
                bar.total = bar.n + len(done) + len(pending)
                bar.update(len(done))
    finally:
        if bar is not None:
            bar.close()


def _progress_bar(total: int) -> Any:
    from tqdm import tqdm

    return tqdm(total=total, desc="compiling", unit="subgraph", leave=False)
