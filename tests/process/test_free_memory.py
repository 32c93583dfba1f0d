"""The heap's free pages go back to the system while a comparison runs."""

import itertools
import threading

import pytest

from torch_modcache.process import garbage


def test_memory_is_returned_as_the_process_grows_and_no_thread_is_left(monkeypatch):
    sizes, returned, threads = itertools.count(step=2**30), threading.Event(), set(threading.enumerate())
    monkeypatch.setattr(garbage, "_resident_bytes", lambda: next(sizes))
    monkeypatch.setattr(garbage, "return_free_memory", returned.set)
    with pytest.raises(KeyError), garbage.free_memory_returned():
        returned.clear()
        assert returned.wait(30)
        raise KeyError
    assert set(threading.enumerate()) <= threads
