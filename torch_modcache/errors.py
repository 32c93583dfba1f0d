"""The errors and the warning that users can catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModcacheError(Exception):
    """Base of every error of this package."""


class CaptureError(ModcacheError):
    """A call cannot be shown to behave like a graph. Reaches the caller only with `strict=True`."""


class NeedsPython(CaptureError):
    """Forward is not one graph, though the code between its awkward lines may be several."""


class NeedsInterpreter(NeedsPython):
    """Forward itself must run as Python on every call, for its state or effects. Its children may still be graphs."""


class StateChanges(NeedsInterpreter):
    def __init__(self, when: str, path: str = "") -> None:
        super().__init__(f"forward changes Python state {when} ({path})" if path else when)
        self.state_name = path.removeprefix("global ").split(" in the closure")[0].rpartition(".")[2].partition("[")[0]


class TraceTooSlow(CaptureError):
    """A trace has run out of time."""


class NotCached(CaptureError):
    """With `cached_only=True` and `strict=True`: the cache has no plan for the call."""


class CompileError(ModcacheError):
    """A back end could not build a subgraph. Reaches the caller only with `strict=True`."""


class CheckError(ModcacheError, AssertionError):
    """With `check=True`: a call would not behave as the plain model does."""


class Disturbed(ModcacheError):
    """Another thread has changed what forward reads while its plan was being made. It never reaches the caller."""


class NoDeviceError(ModcacheError):
    """No device is left that can run a subgraph, or one took the only copy of the weights or inputs with it."""


class WrongKeyError(ModcacheError):
    """The key does not open the file, or is no key at all."""


class ExpiredError(ModcacheError):
    """The time of the file, or of its licence, is over, or by this machine's clock has not begun."""


class OverwriteError(ModcacheError, FileExistsError):
    """Writing would have destroyed a file that cannot be made again."""


class ServerError(ModcacheError, ConnectionError):
    """A served model cannot be reached, or has refused a call for a reason of the server's own."""


class DamagedFileError(ModcacheError):
    """The file is not as it was written."""


class UnsupportedFileError(DamagedFileError):
    """The file is of another kind, or of a newer format."""


class SignatureError(DamagedFileError):
    """The file is not signed by a trusted key."""


class WeightsMismatchError(ModcacheError, ValueError):
    """The names or shapes in the file are not the model's."""


class InputMismatchError(ModcacheError, ValueError):
    """A packed model has no plan for these arguments."""


class ModcacheWarning(UserWarning):
    """Something costs speed, or has been left out. The answer is still right."""


@contextmanager
def failures_contained(work: str) -> Iterator[None]:
    """Around work of our own that the plain model does not do. If it fails, the call can still run eagerly."""
    try:
        yield
    except (CaptureError, Disturbed):
        raise
    except Exception as error:
        raise CaptureError(f"{work} failed with {summarize(error)}") from error


def summarize(error: BaseException) -> str:
    """One line about an error, for a warning or a report."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A failed C++ build starts with its command line; the cause comes later.
    cause = next((line for line in lines if " error: " in line), lines[0] if lines else "")
    return cause if isinstance(error, ModcacheError) else f"{type(error).__name__}: {cause[:300]}"
