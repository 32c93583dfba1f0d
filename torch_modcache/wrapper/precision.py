"""Turns the `precision` argument of `wrap` into a lowered plan."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping

import torch

from torch_modcache import huggingface, internals
from torch_modcache.backends import host
from torch_modcache.checking.accuracy import AccuracyGuard, Example
from torch_modcache.digests import digest_json
from torch_modcache.executor.side_effects import RandomState
from torch_modcache.guards.stream import tensor_digest
from torch_modcache.options import Precision
from torch_modcache.plan.plan import Plan

_SAMPLED_VALUES = 8


def key_parts(precision: Precision, model: torch.nn.Module, prefix: str) -> dict[str, str]:
    """Which layers stay wider depends on the weights, so other weights are measured afresh."""
    if not precision:
        return {}
    asked = [list(precision.items()), prefix] if isinstance(precision, Mapping) else precision
    weights = (weight.detach() for weight in model.parameters() if weight.layout is torch.strided and weight.numel())
    rows = (weight[tuple(size // 2 for size in weight.shape[:-1])].flatten() for weight in weights)
    sample = torch.cat([torch.zeros(1, device="cpu"), *(row[:_SAMPLED_VALUES].cpu().float() for row in rows)])
    return {"precision": digest_json([asked, _largest_byte()]), "weights to lower": tensor_digest(sample)}


def lowered_plan(
    plan: Plan,
    precision: Precision,
    model: torch.nn.Module,
    prefix: str,
    sources: list[torch.Tensor],
    sizes: Mapping[str, int],
) -> Plan:
    """`prefix` is the name of the plan's module in the wrapped model. `sources` and `sizes` are those of one call."""
    by_tensor = defaultdict(list)
    for name, parameter in model.named_parameters(prefix, remove_duplicate=False):
        by_tensor[id(parameter)].append(name)
    names = {}  # several for a tied weight
    for path, weight in zip(plan.weights, sources[len(plan.inputs) :], strict=False):
        found = by_tensor[id(weight)] or [f"{prefix}.{path.removeprefix('model.')}".lstrip(".")]
        names[path] = [name.removesuffix(".weight") for name in found]
    random = RandomState(subgraph.home for subgraph in plan.subgraphs)
    guard = AccuracyGuard(
        plan, Example(sources, sizes, random.restore), _largest_byte(), huggingface.can_generate(model)
    )
    with torch.inference_mode(False), torch.no_grad(), internals.DisableAutocast():
        return guard.lowered_plan(
            lambda path: _asked_for(precision, names[path]), lambda path: names[path][0], isinstance(precision, Mapping)
        )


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


def _largest_byte() -> int:
    instructions = host.best_instructions()
    return instructions.largest_byte if instructions else 255
