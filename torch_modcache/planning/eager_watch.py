"""Warns when what should make a call eager now and then does so for most calls."""

from torch_modcache.reporting.journal import EventKind, Journal

_MISSES_WORTH_A_WARNING = 32
_FAILURES_WORTH_A_WARNING = 4


class _Window:
    """Counts eager calls, and starts again each time that it has `size` of them."""

    def __init__(self, size: int) -> None:
        self._size, self._eager, self._first_call = size, 0, 0

    def add(self, call_number: int) -> bool:
        """Returns whether that fills the window, with more eager calls than others."""
        if not self._eager:
            self._first_call = call_number
        self._eager = (self._eager + 1) % self._size
        return not self._eager and call_number - self._first_call < 2 * self._size


class EagerWatch:
    """That of one module."""

    def __init__(self, journal: Journal, label: str) -> None:
        self._journal, self._label = journal, label
        self.calls = 0  # however they were answered
        self._misses, self._failures = _Window(_MISSES_WORTH_A_WARNING), _Window(_FAILURES_WORTH_A_WARNING)

    def note_miss(self, cause: str) -> None:
        """The plain model has answered a call, so that a plan could be found for it."""
        if self._misses.add(self.calls) and not self._journal.has_warned_of_eager:
            self._warn(f"they have each needed another plan ({cause})")

    def note_failure(self, reason: str) -> None:
        """The plain model answers a call that has a plan."""
        self._journal.note(EventKind.EAGER, reason, self._label or None)
        if self._failures.add(self.calls):
            self._warn(reason)

    def _warn(self, reason: str) -> None:
        self._journal.warn_eager(f"most calls of {self._label or 'the model'} run eagerly", reason)
