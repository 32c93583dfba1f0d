"""A call's arguments by name, for telling the user which one has changed."""

import inspect
from typing import Any, NamedTuple

from torch_modcache.digests import digest
from torch_modcache.guards.call import Call
from torch_modcache.guards.structure import Flattened, describe


class Argument(NamedTuple):
    """Each field covers one part of a plan's key. Values can be secrets, so there are only digests."""

    structure: str
    values: str
    kinds: str
    layouts: str


def arguments_of(forward: Any, call: Call) -> dict[str, Argument]:
    args, kwargs, _ = call.rebuilt(call.tensors)
    names = _positional_names(forward)
    named = {names[n] if n < len(names) else f"argument {n}": value for n, value in enumerate(args)} | kwargs
    return {name: _described(Flattened(value)) for name, value in named.items()}


def _described(parts: Flattened) -> Argument:
    kinds = [(tensor.dtype, tensor.device, tensor.ndim, tensor.requires_grad) for tensor in parts.tensors]
    layouts = [(tensor.shape, tensor.stride()) for tensor in parts.tensors]
    texts = describe(parts.outline), describe(tuple(parts.leaves)), repr(kinds), repr(layouts)
    return Argument(*(digest(text)[:8] for text in texts))


def _positional_names(forward: Any) -> list[str]:
    try:
        parameters = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):  # it is written in C
        return []
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
