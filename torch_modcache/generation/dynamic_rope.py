"""Lets a model of transformers' with dynamic rope scaling be one graph.

Its rotary embedding branches on the largest position, and replaces its frequencies for every token past the original
length. Inside a wrapper's calls, the same update is made without branches and in place.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.guards import watcher
from torch_modcache.huggingface.rope import Scaling, Updated, named_arguments, scalings_of, usual_scalings_in
from torch_modcache.partial.diversion import is_replaced, replaced


def _call(module: Any, *args: Any, **kwargs: Any) -> Any:
    given = named_arguments(args, kwargs)
    scaling, positions = Scaling(module, given.get("layer_type")), given.get("position_ids")
    if isinstance(positions, torch.Tensor) and scaling in scalings_of(module) and "forward" not in vars(module):
        if trace := watcher.state.tracing:  # the guards do not look at this package's code
            trace.computed_names.update(scaling.attributes_read)
        if scaling.update(positions):
            return type(module).forward(Updated(module), *args, **kwargs)
    return internals.module_call(module, *args, **kwargs)


class DynamicRope:
    """That of some models' modules."""

    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        self._found = usual_scalings_in(models)

    @property
    def exists(self) -> bool:
        return bool(self._found)

    def is_due(self) -> bool:
        """Whether there is an update to replace, which this thread has not replaced yet."""
        return not all(is_replaced(one.module) for one in self._replaceable)

    def updated_in_place(self) -> AbstractContextManager[None]:
        self.make_writable()  # the plain model replaces the tensors when it is called
        return replaced({one.module: partial(_call, one.module) for one in self._replaceable})

    def make_writable(self) -> None:
        for scaling in self._replaceable:
            scaling.make_writable()

    @cached_property
    def _replaceable(self) -> list[Scaling]:
        try:
            return self._found if all(one.updates_as_transformers_does() for one in self._found) else []
        except Exception:  # the model is then divided around its rotary embedding
            return []
