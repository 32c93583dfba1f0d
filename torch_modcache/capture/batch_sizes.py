"""Keeps a packed sequence's batch size symbolic where torch's recurrent modules check their states against it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from torch import nn

from torch_modcache import internals
from torch_modcache.process.patches import attribute_replaced


@contextmanager
def batch_sizes_left_symbolic() -> Iterator[None]:
    """The caller must hold the tracing lock."""
    with ExitStack() as stack:
        for owner, name in ((nn.RNNBase, "get_expected_hidden_size"), (nn.LSTM, "get_expected_cell_size")):
            stack.enter_context(attribute_replaced(owner, name, _without_int(getattr(owner, name))))
        yield


def _without_int(method: Callable[..., Any]) -> Callable[..., Any]:
    def expected_size(module: nn.Module, input: Any, batch_sizes: Any) -> Any:
        if not isinstance(batch_sizes, internals.FakeTensor):
            return method(module, input, batch_sizes)
        # The method asks an input that is not packed for nothing but its batch size.
        return method(module, SimpleNamespace(size=lambda _: batch_sizes[0].item()), None)

    return expected_size
