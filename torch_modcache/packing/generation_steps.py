"""Describes the plans that `generate` has used by what feeds them, so that a loader can run them without the model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.guards.changes import apply_changes
from torch_modcache.guards.structure import LEAF, MAPPING, OBJECT, SEQUENCE, TENSOR, Flattened, Outline, builder
from torch_modcache.wrapper.learner import HeldPlan

ENCODE, PROMPT, TOKEN = "encode", "prompt", "token"


class NoStep(Exception):
    """Says why a loader could not run the plan."""


class Step(NamedTuple):
    stage: str
    feeds: list[str]  # for each input
    gives: dict[str, int]  # positions among the outputs

    def to_json(self) -> dict[str, Any]:
        results = [[name, {"tensor": position}] for name, position in self.gives.items()]
        return {
            "stage": self.stage,
            "arguments": [[name, {"tensor": position}] for position, name in enumerate(self.feeds)],
            "result": {"class": "dict", "attributes": [], "entries": results},
        }


def step_of(held: HeldPlan, has_encoder: bool, is_encoder: bool) -> Step:
    bindings, binding, _ = held
    plan = binding.router.plan
    if plan.updates:
        raise NoStep("it overwrites a buffer or its cache, as a static cache and the layers of a hybrid model do")
    # The call is acted out on tensors that only stand for their positions.
    inputs, outputs = ([torch.empty(0, device="cpu") for _ in tensors] for tensors in (plan.inputs, plan.outputs))
    containers: list[Any] = []
    args, kwargs = builder(bindings.outline)(inputs, bindings.leaves, containers)
    if args:
        raise NoStep("generate passes it arguments by position")

    def named(value: Any) -> Iterator[tuple[str, str | None, Any]]:
        return ((path, huggingface.feed_for(path, has_encoder, is_encoder), one) for path, one in _by_path(value))

    read = {value for subgraph in plan.subgraphs for value in subgraph.reads}
    feeds, leaves = dict[int, str](), []
    for path, feed, value in named(kwargs):
        if not isinstance(value, torch.Tensor):
            leaves.append((feed, value))
        elif (position := _position(value, inputs)) not in read and (feed is None or not plan.inputs[position].shape):
            feeds[position] = "unused"
        elif feed is None:
            raise NoStep(f"forward takes {path}, which a loader cannot make")
        else:
            feeds[position] = feed
    for position, leaf in enumerate(bindings.counters, len(inputs) - len(bindings.counters)):
        if leaves[leaf][0] != "past":
            raise NoStep("forward takes a number that varies")
        feeds[position] = "past"
    # A size of 1 is fixed in a plan, so the shape of the cache tells that length apart, unless a window keeps one row.
    keeps_one_row = any(huggingface.is_window(feed) and value == 2 for feed, value in leaves)
    fixed = [value for n, (feed, value) in enumerate(leaves) if feed == "past" and n not in bindings.counters]
    if any(value and (value > 1 or keeps_one_row) for value in fixed):
        raise NoStep("it serves only one length of the cache")

    result = dict(_by_path(apply_changes(binding.outcome_with(outputs, binding.leaves, containers))))
    name, feed = (huggingface.ENCODED, "encoded") if is_encoder else (huggingface.LOGITS, "logits")
    if not isinstance(result.get(name), torch.Tensor):
        raise NoStep(f"its result has no {name}")
    gives = {feed: _position(result[name], outputs)}
    gives |= {feed: n for _, feed, one in named(kwargs) if feed and (n := _position(one, outputs)) >= 0}
    if any(gives.get(feeds[append.input]) != append.output for append in plan.appends):
        raise NoStep("it moves a tensor of the cache to another place")
    stage = ENCODE if is_encoder else TOKEN if any(one.startswith("cache.") for one in feeds.values()) else PROMPT
    return Step(stage, [feeds[position] for position in range(len(inputs))], gives)


def _position(tensor: Any, tensors: list[torch.Tensor]) -> int:
    return next((position for position, one in enumerate(tensors) if one is tensor), -1)


def _by_path(value: Any) -> Iterator[tuple[str, Any]]:
    """Its tensors and leaves in order, under paths such as "cache.layers.0.keys"."""
    parts = Flattened(value)
    leaves = iter(parts.leaves)

    def visit(outline: Outline, path: str) -> Iterator[tuple[str, Any]]:
        if outline[0] in (TENSOR, LEAF):
            yield path[1:], parts.tensors[outline[1]] if outline[0] == TENSOR else next(leaves)
        elif outline[0] in (SEQUENCE, MAPPING, OBJECT):
            for name, part in enumerate(outline[2]) if outline[0] == SEQUENCE else (*outline[2], *outline[3]):
                yield from visit(part, f"{path}.{name}")

    return visit(parts.outline, "")
