"""The compiler process's side of the pipe from its program: what to do next, how urgently, and when to stop."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from torch_modcache.compiler.messages import Order, Ticket

LOW_PRIORITY = 10
# A program that has ended by itself gets its cache filled for the next run, but must not hold the machine for long.
SECONDS_AFTER_THE_PROGRAM = 180
# A caller that will wait says so only after it has sent its jobs.
_SECONDS_FOR_A_CALLER_TO_WAIT = 0.2


class Orders:
    def __init__(self, stop: Callable[[], None]) -> None:
        """`stop` ends this process and its compilers."""
        self._stop, self._is_awaited = stop, threading.Event()
        self._jobs: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def jobs(self) -> Iterator[Ticket]:
        return iter(self._jobs.get, None)

    def run(self, work: Callable[[], None]) -> None:
        """At low priority, unless a caller waits. Only root can raise a priority again, so each work gets a thread."""
        niceness = 0 if self._is_awaited.wait(_SECONDS_FOR_A_CALLER_TO_WAIT) else LOW_PRIORITY
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(niceness,)) as thread:
            thread.submit(work).result()

    def _listen(self) -> None:
        while ticket := Ticket.read(sys.stdin.buffer):
            match ticket.order:
                case Order.COMPILE:
                    self._jobs.put(ticket)
                case Order.CALLER_WAITS:
                    self._is_awaited.set()
                case Order.NOBODY_WAITS:
                    self._is_awaited.clear()
                case Order.FINISH:
                    self._jobs.put(None)
                case Order.FINISH_ALONE:
                    self._is_awaited.clear()
                    self._jobs.put(None)
                    threading.Timer(SECONDS_AFTER_THE_PROGRAM, self._stop).start()
                    return
        self._stop()  # the program has been killed
