"""Hides torch's recurrent layers from Inductor, which would unroll them for one length."""

from collections.abc import Callable
from typing import Any

import torch

from torch_modcache.operators.recurrent_layers import RECURRENT_LAYERS, Layers
from torch_modcache.passes.operators import short_name

_NAME = "modcache::recurrent_layer"
_PARAMETERS = (
    "str name, Tensor sequence, Tensor? batch_sizes, Tensor[] states, Tensor[] weights, bool has_biases, int depth, "
    "float dropout, bool train, bool bidirectional, bool batch_first"
)


def _run(name: str, *layers: Any) -> list[torch.Tensor]:
    with torch.no_grad():
        return [result.contiguous() for result in getattr(torch, name)(*Layers(*layers).arguments())]


def _empty_results(_: str, *layers: Any) -> list[torch.Tensor]:
    return [result.contiguous() for result in Layers(*layers).empty_results()]


if not hasattr(torch.ops.modcache, "recurrent_layer"):  # a notebook may import the package afresh
    torch.library.define(_NAME, f"({_PARAMETERS}) -> Tensor[]")
    torch.library.impl(_NAME, "CPU", _run)
    torch.library.impl(_NAME, "Meta", _empty_results)


def with_whole_layers(call: Callable[..., Any], operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if operator in RECURRENT_LAYERS:
        return torch.ops.modcache.recurrent_layer(short_name(operator), *Layers.of(args))
    return call(operator, args, kwargs)
