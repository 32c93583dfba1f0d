"""Keeps transformers from handing a wrapper's decoding to torch.compile, as it does with a static cache on a GPU.

Dynamo would get the plain forward, with no cache, failover or precision of ours.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_modcache import huggingface


class _Thread(threading.local):
    is_in_a_wrapper = False


_thread = _Thread()


@contextmanager
def without_auto_compile() -> Iterator[None]:
    """For this thread. It covers the models inside the wrapped one too, such as PEFT's."""
    module, kind, name = huggingface.AUTO_COMPILE
    if generator := getattr(sys.modules.get(module), kind, None):
        _make_thread_aware(generator, name)
    outer, _thread.is_in_a_wrapper = _thread.is_in_a_wrapper, True
    try:
        yield
    finally:
        _thread.is_in_a_wrapper = outer


@functools.cache
def _make_thread_aware(generator: type, name: str) -> None:
    if theirs := getattr(generator, name, None):

        @functools.wraps(theirs)
        def should_compile(*args: Any, **kwargs: Any) -> Any:
            return not _thread.is_in_a_wrapper and theirs(*args, **kwargs)

        setattr(generator, name, should_compile)
