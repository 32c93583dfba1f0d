"""The time inside the native library's runs, which the rest of a call's time is set against."""

import time

from torch_modcache.native.library import library


class Stopwatch:
    def __init__(self, monkeypatch):
        self.seconds, native = 0.0, library().c
        for name in ("modcache_run", "modcache_run_on_caches", "modcache_resume"):
            monkeypatch.setattr(native, name, self._around(getattr(native, name)))

    def _around(self, function):
        def timed(*args):
            start = time.perf_counter()
            result = function(*args)
            self.seconds += time.perf_counter() - start
            return result

        return timed
