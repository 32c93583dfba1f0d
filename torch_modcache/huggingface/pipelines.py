"""The pipelines of diffusers and of transformers, which hold models and are no modules themselves."""

import functools
import itertools
import types
from collections import UserDict
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch

_BASE_IN_TRANSFORMERS = ("transformers.pipelines.base", "Pipeline")
_CALL_OF_THE_MODEL = "_forward"


def is_pipeline(value: Any) -> bool:
    return not isinstance(value, torch.nn.Module) and (_is_of_diffusers(value) or is_of_transformers(value))


def _is_of_diffusers(value: Any) -> bool:
    return isinstance(getattr(type(value), "components", None), property)


def is_of_transformers(value: Any) -> bool:
    return any((base.__module__, base.__name__) == _BASE_IN_TRANSFORMERS for base in type(value).__mro__)


def modules_of(pipeline: Any) -> dict[str, torch.nn.Module]:
    """Beside its model, one of transformers' may have an assistant or a vocoder."""
    members = pipeline.components if _is_of_diffusers(pipeline) else vars(pipeline)
    return {name: one for name, one in members.items() if isinstance(one, torch.nn.Module)}


def methods_for(base: type) -> dict[str, Any]:
    """Transformers collates a batch in the order of a set, and each order of keywords would need plans of its own."""
    theirs: Any = getattr(base, _CALL_OF_THE_MODEL, None)
    if not str(getattr(theirs, "__module__", "")).startswith("transformers.pipelines."):  # others may rely on the order
        return {}

    @functools.wraps(theirs)
    def with_sorted_inputs(self: Any, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(inputs) in (dict, UserDict):
            inputs = type(inputs)({name: inputs[name] for name in sorted(inputs)})
        return getattr(base, _CALL_OF_THE_MODEL)(self, inputs, *args, **kwargs)

    return {_CALL_OF_THE_MODEL: with_sorted_inputs}


@contextmanager
def call_count_kept(pipeline: Any) -> Iterator[None]:
    count = pipeline.call_count
    try:
        yield
    finally:
        pipeline.call_count = count


def with_inputs_at_hand(pipeline: Any, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For a dataset, one of transformers' computes nothing until its result is read. So it gets the first batch."""
    batch_size = kwargs.get("batch_size") or getattr(pipeline, "_batch_size", None) or 1

    def at_hand(value: Any) -> Any:
        if isinstance(value, types.GeneratorType):
            raise TypeError("a rehearsal would use up this generator, so pass a list of a few such inputs instead")
        if not isinstance(value, torch.utils.data.Dataset):
            return value
        count = min(batch_size, len(value)) if isinstance(value, Sized) else batch_size
        return list(itertools.islice(value, count))  # type: ignore[call-overload]

    return tuple(map(at_hand, args)), {name: at_hand(value) for name, value in kwargs.items()}
