"""What a miss asks for when a forward is not one graph. `partial/division.py` provides it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch_modcache.errors import CaptureError
from torch_modcache.reporting.journal import Answer

Serve = Callable[[tuple[Any, ...], dict[str, Any]], Answer]  # from a call's args and kwargs


class Divider(Protocol):
    """That of one module."""

    def before_tracing(self) -> Serve | None:
        """Serves a call partly compiled. None: no module in it has a hook, or has been given to `torch.compile`."""

    def after(self, error: CaptureError, may_use_dynamo: bool) -> Serve | None:
        """Serves a call that has no plan, partly compiled. None: the call must run eagerly."""

    def forget(self) -> None:
        """The module has a plan as a whole now, so its parts need none."""

    def counted_as_eager(self) -> AbstractContextManager[None]:
        """Around a call that will never have a plan, so that a divided call around it counts its arithmetic."""
