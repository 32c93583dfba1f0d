"""Whether something can be used now, and the probing that finds out when it can again."""

import os
import threading
import time
import weakref
from collections.abc import Callable

from torch_modcache.process.concurrency import new_lock, on_fork

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 30.0
# Between probes: a recovery goes unnoticed for a quarter of the outage, and never for long.
_PAUSE_GROWTH, _LONGEST_PROBE_PAUSE_SECONDS = 1.25, 3.0
# A failure this soon after a return is a flap. Each flap doubles the pause before the first probe.
STEADY_SECONDS = 10.0


class _Epoch:
    """Rises whenever anything that routes depend on changes, so that a call has one number to compare."""

    value = 0

    def advance(self) -> None:
        with _lock:
            self.value += 1


_lock = new_lock()
epoch = _Epoch()
on_fork(after_in_child=epoch.advance)  # so that the child's first call looks at its devices and builds afresh


class Health:
    def __init__(self, probe: Callable[[], str | None], absence: str | None = None) -> None:
        """`probe` returns what is wrong, or None, within a time limit."""
        self._probe = probe
        self.absence = absence
        self.disabled = False
        self.fault: str | None = None
        self.available = absence is None  # the flag that is read before each subgraph
        self._hold_off = FIRST_PAUSE_SECONDS
        self._returned_at = float("-inf")
        self.outages = 0
        self._watched_in: int | None = None  # the process that has a thread probing for the end of this outage

    @property
    def cause(self) -> str | None:
        return self.absence or ("disabled" if self.disabled else self.fault)

    def set_disabled(self, disabled: bool) -> None:
        with _lock:
            self.disabled = disabled
            self._publish()

    def set_absence(self, absence: str | None) -> None:
        with _lock:
            self.absence = absence
            self._publish()

    def fail(self, fault: str) -> None:
        with _lock:
            if self.fault:
                return
            # The time it must last grows with the pause, or a slow flap would never count as one.
            flapping = time.monotonic() - self._returned_at < max(STEADY_SECONDS, 2 * self._hold_off)
            self._hold_off = min(2 * self._hold_off, LONGEST_PAUSE_SECONDS) if flapping else FIRST_PAUSE_SECONDS
            self.fault = fault
            self.outages += 1
            self._watched_in = None
            self._publish()
        self.keep_watching()

    def keep_watching(self) -> None:
        """Starts the probing of an outage, which a forked child must do again."""
        if not self.fault:
            return
        with _lock:
            if self._watched_in == os.getpid():
                return
            self._watched_in = os.getpid()
            arguments = (weakref.ref(self), self.outages, self._hold_off)
        threading.Thread(target=_watch, args=arguments, name="modcache probe", daemon=True).start()

    def recheck(self) -> None:
        """Probes now, and ends the outage if the answer is good."""
        outage = self.outages
        if self.fault and not self.absence and self._probe() is None:
            with _lock:
                if self.outages == outage:
                    self.fault, self._returned_at = None, time.monotonic()
                    self._publish()

    def _publish(self) -> None:
        self.available = self.cause is None
        epoch.advance()


def _watch(reference: "weakref.ref[Health]", outage: int, hold_off: float) -> None:
    time.sleep(hold_off)
    pause = FIRST_PAUSE_SECONDS
    while (health := reference()) and health.fault and not health.absence and health.outages == outage:
        health.recheck()
        del health  # whoever owns it may go away during the pause
        time.sleep(pause)
        pause = min(pause * _PAUSE_GROWTH, _LONGEST_PROBE_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
