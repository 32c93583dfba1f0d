"""Notes the calls of `generate` that other code makes, so that a warm-up can rehearse them like the user's own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from torch_modcache.generation.caches import generating


class Generation(NamedTuple):
    wrapper: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_inference_mode: bool


class _Thread(threading.local):
    noted: list[Generation] | None = None


_thread = _Thread()


@contextmanager
def generations_noted() -> Iterator[list[Generation]]:
    """The first call of each wrapper's. One inside another, such as an assistant's, is left out."""
    outer, noted = _thread.noted, list[Generation]()
    _thread.noted = noted
    try:
        yield noted
    finally:
        _thread.noted = outer


def note_generation(wrapper: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    noted = _thread.noted
    if noted is not None and generating.caches is None and all(one.wrapper is not wrapper for one in noted):
        noted.append(Generation(wrapper, args, dict(kwargs), torch.is_inference_mode_enabled()))
