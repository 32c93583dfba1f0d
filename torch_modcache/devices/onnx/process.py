"""The program's side of a plug-in's process (host.py).

A process keeps a driver's chatter, crashes and threads out of the program. One that hangs can be replaced.
"""

import json
import os
import queue
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy

from torch_modcache.devices.onnx import host
from torch_modcache.devices.onnx.host import Message
from torch_modcache.process.concurrency import Task, new_lock, on_fork
from torch_modcache.process.forking import fork_delayed

_running: "weakref.WeakSet[PluginProcess]" = weakref.WeakSet()


class PluginError(RuntimeError):
    """The plug-in has refused a request, and its process lives on."""


class ProcessEnded(RuntimeError):
    pass


class Held:
    """A session or a tensor in the process, which lets go of it once this is gone."""

    def __init__(self, number: int, forgotten: deque[int]) -> None:
        self.number = number
        weakref.finalize(self, forgotten.append, number)


class _Request(NamedTuple):
    message: Message
    seconds: float
    task: Task[Message]


class PluginProcess:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.end: str | None = None  # why it has ended
        self.seconds_for_queued_work = 0.0  # a GPU answers at once if no result leaves it, and the next run waits
        self.on_fault: Callable[[str], None] = lambda _: None
        self._lock, self._unanswered = new_lock(), 0
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._numbers, self._forgotten = count(), deque[int]()
        with fork_delayed(brief=True):  # a child that another thread forked just now would keep the far end open
            self._connection, far_end = socket.socketpair()
            with far_end:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", host.__file__, str(far_end.fileno()), json.dumps(list(map(str, sys.path)))],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[far_end.fileno()],
                    env={name: value for name, value in os.environ.items() if "MODCACHE" not in name}
                    | dict(environment),
                    process_group=0,  # out of reach of the user's Ctrl-C
                )
            _running.add(self)
        threading.Thread(target=self._serve, name="modcache plug-in", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return self._unanswered > 0

    def new_held(self) -> Held:
        return Held(next(self._numbers), self._forgotten)

    def ask(self, do: str, seconds: float, arrays: Sequence[numpy.ndarray] = (), **words: Any) -> Message:
        """If the process takes longer, it is ended. Another thread talks to it, so Ctrl-C leaves no answer unread."""
        task: Task[Message] = Task()
        with self._lock:
            if self.end:
                raise ProcessEnded(self.end)
            self._requests.put(_Request(Message({"do": do, **words}, arrays), seconds, task))
            self._unanswered += 1
        return task.result()

    def close(self) -> None:
        """Once it has answered what has been asked."""
        with self._lock:
            self.end = self.end or "its process has been closed"
            self._requests.put(None)

    def _serve(self) -> None:
        fault = None
        while request := self._requests.get():
            fault = fault or self._answer(request)
            with self._lock:
                self._unanswered -= 1
            if fault:
                request.task.set_exception(ProcessEnded(fault))
            del request
        self.process.kill()
        self._close_pipes()
        self.process.wait()

    def _answer(self, request: _Request) -> str | None:
        """Returns the fault, if there has been one."""
        forgotten = [self._forgotten.popleft() for _ in range(len(self._forgotten))]
        try:
            self._connection.settimeout(request.seconds)
            host.send(self._connection, request.message._replace(words={**request.message.words, "forget": forgotten}))
            reply = host.receive(self._connection)
        except (OSError, EOFError, MemoryError) as error:
            is_late = isinstance(error, TimeoutError)
            self.end = fault = f"not answering within {request.seconds:.0f} s" if is_late else "its process has ended"
            self.close()
            self.on_fault(fault)
            return fault
        if "error" in reply.words:
            request.task.set_exception(PluginError(reply.words["error"]))
        else:
            request.task.set_result(reply)
        return None

    def _close_pipes(self) -> None:
        assert self.process.stdin
        self._connection.close()
        self.process.stdin.close()


def _leave_to_the_parent() -> None:
    for process in list(_running):
        process.end = "its process belongs to the one that this was forked from"
        process._close_pipes()
        process.process.returncode = 0  # so that nothing here waits for it


on_fork(after_in_child=_leave_to_the_parent)
