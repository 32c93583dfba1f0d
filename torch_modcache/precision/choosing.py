"""Turns the `precision` argument of `wrap` into a first choice for each layer of a plan."""

import contextlib
import dataclasses
import fnmatch
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from torch_modcache import huggingface, internals
from torch_modcache.checking.choice import Choice, Precisions
from torch_modcache.checking.distance import UNMEASURED, Distance, Example, Padding
from torch_modcache.checking.simulation import Simulation
from torch_modcache.checking.widening import widened
from torch_modcache.digests import digest_json
from torch_modcache.executor.growing import laid_out_by_copying
from torch_modcache.executor.side_effects import RandomState
from torch_modcache.guards.call import Call
from torch_modcache.guards.stream import tensor_digest
from torch_modcache.guards.structure import tensors_in
from torch_modcache.native.library import library, why_missing
from torch_modcache.options import Precision
from torch_modcache.passes.arithmetic import factors_of, is_product
from torch_modcache.passes.lowering import Role, Site, sites_in
from torch_modcache.plan.plan import Plan

MARGIN = 0.9  # of the allowed error, which widening aims for, so that the next call of the same kind fits too
_SAMPLED_VALUES = 8
_NARROW = 6  # times smaller than the largest layer of a block
# With whether they mark the tokens, and not the padding.
_MASKS = {huggingface.MASK: True, "src_key_padding_mask": False}


def key_parts(precision: Precision, model: torch.nn.Module, prefix: str) -> dict[str, str]:
    """Which layers stay wider depends on the weights, so models that share a cache each keep their own choice."""
    if not precision:
        return {}
    asked = [list(precision.items()), prefix] if isinstance(precision, Mapping) else precision
    weights = (weight.detach() for weight in model.parameters() if weight.layout is torch.strided and weight.numel())
    rows = (weight[tuple(size // 2 for size in weight.shape[:-1])].flatten() for weight in weights)
    sample = torch.cat([torch.zeros(1, device="cpu"), *(row[:_SAMPLED_VALUES].cpu().float() for row in rows)])
    return {"precision": digest_json([asked, largest_byte()]), "weights to lower": tensor_digest(sample)}


def first_choice(
    plan: Plan,
    precision: Precision,
    model: torch.nn.Module,
    prefix: str,
    call: Call,
    inputs: list[torch.Tensor],
    state: list[torch.Tensor],
    simulates: bool,
) -> tuple[Choice, Distance]:
    """From the call that the plan was made from. `prefix` is the name of the plan's module in the wrapped model.

    Unless it `simulates`, no layer is widened yet. The monitor measures every plan before that answers a call.
    """
    sites = [list(sites_in(plan, subgraph)) for subgraph in plan.subgraphs]
    all_sites, names = list(itertools.chain.from_iterable(sites)), _names_of_layers(plan, model, prefix, state)
    asked = {site.path: _asked_for(precision, names[site.path]) for site in all_sites}
    is_by_hand, predicts_tokens = isinstance(precision, Mapping), huggingface.can_generate(model)
    narrowest = _for_a_language_model(asked, all_sites) if predicts_tokens and not is_by_hand else asked
    choice = Choice(
        plan,
        sites,
        names={path: names[path][0] for path in asked},
        asked=asked,
        narrowest=narrowest,
        chosen=narrowest,
        operations={},
        other_operations=0,
        predicts_tokens=predicts_tokens,
        padding=_padding_in(call, model),
    )
    example = example_of(choice, inputs, state, plan.sizes_for(call.layouts) or {})
    with exactly():
        operations, others = _operations_in(choice, example)
        choice = dataclasses.replace(choice, operations=operations, other_operations=0 if is_by_hand else others)
        simulation, chosen = Simulation(choice, example, largest_byte()), narrowest
        if not (simulates and simulation.is_telling(simulation.distance(chosen))):
            return choice, UNMEASURED
        if simulation.distance(chosen).error > choice.allowed_error:
            chosen = widened(simulation, chosen, MARGIN * choice.allowed_error) or chosen
        return simulation.choice_of(chosen), simulation.distance(chosen)


def example_of(
    choice: Choice, inputs: list[torch.Tensor], state: list[torch.Tensor], sizes: Mapping[str, int]
) -> Example:
    plan = choice.exact_plan
    restore = RandomState(subgraph.home for subgraph in plan.subgraphs).restore if plan.random else lambda: None
    tokens = choice.padding.tokens(inputs) if choice.padding else None
    return Example([*laid_out_by_copying(plan, inputs, sizes), *state], sizes, tokens, restore)


@contextlib.contextmanager
def exactly() -> Iterator[None]:
    """The modes in which a plan is measured."""
    with torch.inference_mode(False), torch.no_grad(), internals.DisableAutocast():
        yield


def _names_of_layers(
    plan: Plan, model: torch.nn.Module, prefix: str, state: list[torch.Tensor]
) -> dict[str, list[str]]:
    """By the weights' paths. A tied weight has several."""
    by_tensor = defaultdict(list)
    for name, parameter in model.named_parameters(prefix, remove_duplicate=False):
        by_tensor[id(parameter)].append(name)
    names = {}
    for path, weight in zip(plan.weights, state, strict=False):
        found = by_tensor[id(weight)] or [f"{prefix}.{path.removeprefix('model.')}".lstrip(".")]
        names[path] = [name.removesuffix(".weight") for name in found]
    return names


def _operations_in(choice: Choice, example: Example) -> tuple[dict[str, int], int]:
    """Those of each layer, and those of the products with weights that no precision fits, such as recurrent layers."""
    plan, by_layer, others = choice.exact_plan, dict.fromkeys(choice.asked, 0), 0
    weights = {internals.storage_address(weight) for weight in example.sources[len(plan.inputs) :]}

    def has_a_weight(args: Any) -> bool:
        return not weights.isdisjoint(map(internals.storage_address, tensors_in(args)))

    def count(paths: Mapping[int, str], positions: Iterator[int], operator: Any, args: Any, kwargs: Any) -> Any:
        nonlocal others
        result = operator(*args, **kwargs)
        if path := paths.get(next(positions)):
            by_layer[path] += math.prod(factors_of(operator, args, result))
        elif hasattr(operator, "namespace") and is_product(operator) and has_a_weight(args):
            others += math.prod(factors_of(operator, args, result))
        return result

    example.values(
        plan, lambda n: partial(count, {site.position: site.path for site in choice.sites[n]}, itertools.count())
    )
    return by_layer, others


def _padding_in(call: Call, model: torch.nn.Module) -> Padding | None:
    """By its usual names, among the arguments or in a dict that is one of them."""
    args, named, _ = call.rebuilt(call.tensors)
    with contextlib.suppress(TypeError, ValueError):  # it is written in C
        named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | named
    for arguments in (named, *(value for value in named.values() if isinstance(value, Mapping))):
        for name, marks_tokens in _MASKS.items():
            for position, tensor in enumerate(call.tensors):
                if tensor is arguments.get(name) and tensor.ndim in (2, 4):
                    return Padding(position, marks_tokens)
    return None


def _for_a_language_model(asked: Precisions, sites: list[Site]) -> Precisions:
    """One token says little about perplexity, and all of a model's plans should share their prepared weights. So these
    choices follow from shapes alone.

    A few features of each token are far larger than the rest, which one range for the token would pay for. In int4, the
    layer that gives the logits and the narrow ones that make shared keys and values cost most accuracy for their size.
    """
    linears = [site for site in sites if site.operands.role is Role.LINEAR]
    largest = max((site.weight.numel() for site in linears[:-1]), default=0)
    delicate = {site.path for site in linears if site is linears[-1] or site.weight.numel() * _NARROW <= largest}
    return {
        path: "int8 weights" if precision == "int8" or (precision == "int4" and path in delicate) else precision
        for path, precision in asked.items()
    }


def _asked_for(precision: Precision, names: list[str]) -> str | None:
    """The first pattern that matches the layer decides, or else the first that matches the module around it."""
    if not isinstance(precision, Mapping):
        return precision
    while True:
        for pattern, choice in precision.items():
            if any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names):
                return choice
        if not any(names):
            return None
        names = [name.rpartition(".")[0] for name in names]


def largest_byte() -> int:
    """Of an int8 layer's input. Without VNNI, a sum of two larger products would saturate."""
    return 127 if not why_missing() and library().variant in ("avx2", "avx512") else 255
