"""What OpenVINO can still do in a forked child, which has its objects and none of its threads.

It keeps pools of threads for the whole process, and has no way to end them. Work that is handed to one would never be
done. A call on the CPU needs none, as it runs in the caller's thread, and the same goes for a build with no streams.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_modcache.errors import CompileError
from torch_modcache.process.concurrency import on_fork


class _Inheritance:
    def __init__(self) -> None:
        self._core: Any = None
        self._has_built = False
        self._builders: list[int] = []  # the threads inside `building`
        self._drivers_are_lost = self._locks_may_be_held = False
        self.threads_are_lost = False

    def watch(self, core: Any) -> Any:
        self._core = core
        return core

    def obstacle(self, unit: str) -> str | None:
        """Why nothing can be built or run on the unit in this process."""
        if self._locks_may_be_held:
            return "this process was forked while OpenVINO was building an engine; call wait(fast) before the fork"
        if self._drivers_are_lost and unit != "CPU":
            return f"OpenVINO's {unit} cannot be used across a fork; wrap the model after the fork"
        return None

    @contextmanager
    def building(self, unit: str) -> Iterator[None]:
        if obstacle := self.obstacle(unit):
            raise CompileError(obstacle)
        self._has_built = True
        self._builders.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._builders.remove(thread)

    def after_fork_in_child(self) -> None:
        self.threads_are_lost = self._has_built
        self._locks_may_be_held = bool(self._builders)
        if self._core is not None:
            self._drivers_are_lost = True
            # Never freed, not even at exit, because that would wait for the lost threads to end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._core))


inheritance = _Inheritance()
on_fork(after_in_child=inheritance.after_fork_in_child)
