"""What the queues of this folder have in common with whoever runs them."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

DONE = object()


class Job:
    """Its queue reports any number of results, and then DONE or an exception. Another thread may cancel it."""

    report: Callable[[Any], None]
    is_cancelled = False


class JobQueue(Protocol):
    @property
    def is_busy(self) -> bool: ...

    def add(self, job: Any) -> None: ...

    def round(self) -> Iterator[int]:
        """Does a little of its work. After each call of the model, it yields the number of rows in that."""

    def fail(self, error: Exception) -> None:
        """Ends all its jobs."""
