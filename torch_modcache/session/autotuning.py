"""The autotuners of one wrapper that are still at work."""

import contextlib
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from torch_modcache.cache.disk import DiskStore
from torch_modcache.errors import NoDeviceError
from torch_modcache.executor.autotune import Autotuner, can_be_autotuned
from torch_modcache.executor.router import Router
from torch_modcache.options import Options
from torch_modcache.process.concurrency import new_lock
from torch_modcache.session.uses import Use, WeightHolder


class _Tuning(NamedTuple):
    holder: WeightHolder
    tuner: Autotuner


class Autotuning:
    def __init__(self, options: Options, store: DiskStore | None) -> None:
        self.under_way: dict[Router, _Tuning] = {}
        self._options, self._store, self._lock = options, store, new_lock()

    def start(self, use: Use, inputs: list[torch.Tensor]) -> None:
        router = use.sized.router
        if can_be_autotuned(router.plan, self._options):
            with self._lock:
                if not router.timings and router not in self.under_way:
                    self.under_way[router] = _Tuning(use.holder, Autotuner(use.sized, inputs, self._store))

    def advance(self) -> list[Future[Any]]:
        """Returns the builds that the autotuners wait for."""
        with self._lock:
            for router, (holder, tuner) in list(self.under_way.items()):
                if (state := holder.state) is not None:
                    with contextlib.suppress(NoDeviceError):
                        tuner.advance(state)
                if tuner.is_over or state is None:
                    del self.under_way[router]
            return [future for tuning in self.under_way.values() for future in tuning.tuner.awaited]

    def advance_unless_busy(self) -> None:
        """A call does not wait while another thread is timing."""
        if self._lock.acquire(blocking=False):
            try:
                self.advance()
            finally:
                self._lock.release()
