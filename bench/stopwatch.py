"""The time inside the native library's runs, which the rest of a call's time is set against."""

import time

from torch_modcache.native.library import library


class Stopwatch:
    def __init__(self, monkeypatch, others=()):
        """`others`: the owners and names of further functions to count."""
        self.seconds, native = 0.0, library().c
        for owner, name in ((native, "modcache_run"), (native, "modcache_resume"), *others):
            monkeypatch.setattr(owner, name, self._around(getattr(owner, name)))

    def _around(self, function):
        def timed(*args):
            start = time.perf_counter()
            result = function(*args)
            self.seconds += time.perf_counter() - start
            return result

        return timed
