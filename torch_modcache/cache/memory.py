"""What all the wrappers of a process share. Every table is bounded, so that a long-lived server does not grow."""

from collections import OrderedDict
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from torch_modcache.cache.code import LoadedCode
from torch_modcache.cache.disk import Entry
from torch_modcache.process.concurrency import new_lock

Value = TypeVar("Value")


class RecentlyUsed(Generic[Value]):
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._values: OrderedDict[str, Value] = OrderedDict()
        self._lock = new_lock()

    def get(self, name: str) -> Value | None:
        return self._values.get(name)

    def put(self, name: str, value: Value) -> None:
        with self._lock:
            self._values[name] = value
            self._values.move_to_end(name)
            while len(self._values) > self.limit:
                self._values.popitem(last=False)

    def remove(self, name: str) -> None:
        with self._lock:
            self._values.pop(name, None)

    def starting_with(self, prefix: str) -> dict[str, Value]:
        """The most recent first."""
        with self._lock:
            return {name: value for name, value in reversed(self._values.items()) if name.startswith(prefix)}

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


class CodeInMemory:
    """Keeps the code that a wrapper is using, and some that one has used lately."""

    def __init__(self, limit: int) -> None:
        self.recent: RecentlyUsed[LoadedCode] = RecentlyUsed(limit)
        self._in_use: WeakValueDictionary[str, LoadedCode] = WeakValueDictionary()

    def get(self, name: str) -> LoadedCode | None:
        if code := self._in_use.get(name):
            self.recent.put(name, code)
        return code

    def put(self, name: str, code: LoadedCode) -> None:
        self._in_use[name] = code
        self.recent.put(name, code)

    def clear(self) -> None:
        self.recent.clear()
        self._in_use.clear()


code = CodeInMemory(128)
plans: RecentlyUsed[Entry] = RecentlyUsed(128)
backend_choices: RecentlyUsed[dict[str, Any]] = RecentlyUsed(128)


def clear() -> None:
    for table in (code, plans, backend_choices):
        table.clear()
