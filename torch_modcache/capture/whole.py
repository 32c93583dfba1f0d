"""Keeps operators whole whose own trace would fix a length: recurrent layers, and factories such as `linspace`.

A trace calls a stand-in, which has the same arguments and knows only the shapes. The finished graph names torch's own.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.operators.recurrent_layers import RECURRENT_LAYERS, Layers, as_recurrence
from torch_modcache.passes.operators import FIX_THEIR_LENGTH, named_arguments, short_name
from torch_modcache.plan.expressions import SYMBOLIC

_library = torch.library.Library("modcache", "FRAGMENT")


def _define_stand_in(operator: Any) -> Any:
    name, is_layer = str(operator).replace(".", "_"), operator in RECURRENT_LAYERS
    signature = "(" + str(internals.schema(operator)).partition("(")[2]
    _library.define(name + (signature if is_layer else re.sub(r"\bint\b", "SymInt", signature)))

    def results(mode: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return Layers.of(args).empty_results() if is_layer else _factorys_result(operator, args, kwargs)

    stand_in = getattr(torch.ops.modcache, name).default
    internals.shape_functions[stand_in] = results
    return stand_in


_STAND_INS = {operator: _define_stand_in(operator) for operator in (*RECURRENT_LAYERS, *FIX_THEIR_LENGTH)}
_ORIGINALS = {stand_in: operator for operator, stand_in in _STAND_INS.items()}


def restore_originals(graph: fx.Graph) -> None:
    for node in graph.nodes:
        node.target = _ORIGINALS.get(node.target, node.target)


def call_whole(call: Callable[..., Any], operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """For tracing the gradient of a graph that has such operators."""
    if operator in RECURRENT_LAYERS and (layer := Layers.of(args)).suit_our_kernel:
        return as_recurrence(operator, layer, call)
    is_whole = operator in RECURRENT_LAYERS or (operator in FIX_THEIR_LENGTH and _has_symbols(args))
    return _STAND_INS[operator](*args, **kwargs) if is_whole else call(operator, args, kwargs)


def _recurrent(name: str, *args: Any, **kwargs: Any) -> Any:
    if kwargs or internals.any_autocast_enabled():  # whose casts happen inside the operator
        return NotImplemented
    layers = Layers.of(args)
    packet = getattr(torch.ops.aten, name)
    stand_in = _STAND_INS[packet.input if layers.batch_sizes is None else packet.data]
    if not layers.suit_our_kernel:
        return stand_in(*layers.arguments())
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in layers.tensors)
    if name == "lstm" and layers.batch_sizes is None and internals.mkldnn_enabled() and not trains:
        return NotImplemented  # torch traces it to oneDNN's kernel, which takes any length
    return _one_by_one(stand_in, layers)


def _one_by_one(operator: Any, layers: Layers) -> tuple[torch.Tensor, ...]:
    """So that the dropout between the layers is drawn apart from them."""
    sequence = layers.sequence.transpose(0, 1) if layers.batch_first else layers.sequence
    share, directions, finals = len(layers.weights) // layers.depth, layers.directions, []
    for number in range(layers.depth):
        if number:
            sequence = torch.dropout(sequence, layers.dropout, layers.train)
        layer = layers._replace(
            sequence=sequence,
            states=[state[number * directions : (number + 1) * directions] for state in layers.states],
            weights=layers.weights[number * share : (number + 1) * share],
            depth=1,
            dropout=0.0,
            batch_first=False,
        )
        sequence, *states = operator(*layer.arguments())
        finals.append(states)
    return sequence.transpose(0, 1) if layers.batch_first else sequence, *map(torch.cat, zip(*finals, strict=True))


def _factorys_result(operator: Any, args: Any, kwargs: Any) -> torch.Tensor:
    given = named_arguments(operator, args, kwargs)
    return torch.empty(given[FIX_THEIR_LENGTH[operator]], dtype=given["dtype"], device=given["device"])


def _factory(operator: Any, *args: Any, requires_grad: bool = False, **kwargs: Any) -> Any:
    declared = internals.schema(operator).arguments
    given = named_arguments(operator, args, kwargs)
    numbers = [True if one.name == "periodic" and given[one.name] is None else given[one.name] for one in declared]
    numbers = [number for number, one in zip(numbers, declared, strict=True) if not one.kwarg_only]
    is_plain = len(args) <= len(numbers) and len(given) == len(declared)
    if not (is_plain and _has_symbols(numbers) and all(isinstance(one, (int, float, *SYMBOLIC)) for one in numbers)):
        return NotImplemented
    like = torch.empty(0, dtype=given["dtype"], device=given["device"])
    return _STAND_INS[operator](*numbers, dtype=like.dtype, device=like.device).requires_grad_(requires_grad)


def _has_symbols(values: list[Any]) -> bool:
    return any(isinstance(value, SYMBOLIC) for value in values)


WHOLE_VERSIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): partial(_recurrent, name) for name in map(short_name, RECURRENT_LAYERS)},
    **{getattr(torch, short_name(operator)): partial(_factory, operator) for operator in FIX_THEIR_LENGTH},
}
