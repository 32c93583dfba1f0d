"""Describes the plans that `generate` has used by what feeds them, so that a loader can run them without the model."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.guards.changes import apply_changes
from torch_modcache.guards.structure import (
    LEAF,
    MAPPING,
    OBJECT,
    SEQUENCE,
    TENSOR,
    Flattened,
    Outline,
    builder,
    same_value,
)
from torch_modcache.planning.learner import HeldPlan

# UNCACHED stands in for both PROMPT and TOKEN in a generation that keeps no cache.
ENCODE, PROMPT, TOKEN, UNCACHED = "encode", "prompt", "token", "uncached"
UNUSED = "unused"
_OVERWRITES = "it overwrites its cache, as a static cache and the layers of a hybrid model do"


class NoStep(Exception):
    """Says why a loader could not run the plan."""


class Step(NamedTuple):
    stage: str
    feeds: list[str]  # for each input
    gives: dict[str, int]  # positions among the outputs
    prompt_name: str  # forward's name for the tokens or the source
    options: dict[str, Any]  # as `options_among` gives them

    @property
    def prompt_position(self) -> int:
        return self.feeds.index("source" if self.stage == ENCODE else "tokens")

    def to_json(self) -> dict[str, Any]:
        results = [[name, {"tensor": position}] for name, position in self.gives.items()]
        return {
            "stage": self.stage,
            "arguments": [[name, {"tensor": position}] for position, name in enumerate(self.feeds)],
            "result": {"class": "dict", "attributes": [], "entries": results},
        }


def step_of(held: HeldPlan, module: torch.nn.Module, model: torch.nn.Module) -> Step:
    """`held` is a plan of `module`, which is `model` or a part of it."""
    bindings, binding, _ = held
    plan, encoder = binding.router.plan, huggingface.encoder_of(model)
    is_encoder = module is encoder
    if any(target < len(plan.inputs) for target, _ in plan.updates):
        raise NoStep(_OVERWRITES)
    # The call is acted out on tensors that only stand for their positions.
    inputs, outputs = ([torch.empty(0, device="cpu") for _ in tensors] for tensors in (plan.inputs, plan.outputs))
    containers: list[Any] = []
    args, kwargs = builder(bindings.outline)(inputs, bindings.leaves, containers)
    if args:
        raise NoStep("generate passes it arguments by position")
    options = options_among(kwargs, module)

    def named(value: Any) -> Iterator[tuple[str, str | None, Any]]:
        return ((path, huggingface.feed_for(path, model, is_encoder), one) for path, one in _by_path(value))

    read = {value for subgraph in plan.subgraphs for value in subgraph.reads}
    feeds, leaves, prompt_name = dict[int, str](), [], None
    for path, feed, value in named(kwargs):
        if not isinstance(value, torch.Tensor):
            leaves.append((feed, value))
        elif (position := _position(value, inputs)) not in read and (feed is None or not plan.inputs[position].shape):
            feeds[position] = UNUSED
        elif feed is None:
            raise NoStep(f"forward takes {path}, which a loader cannot make")
        else:
            feeds[position] = feed
            prompt_name = path if feed in ("tokens", "source") else prompt_name
    # Transformers 4 makes that cache's tensors only while it reads the prompt.
    if any(value and huggingface.is_size_of_a_static_cache(feed) for feed, value in leaves):
        raise NoStep(_OVERWRITES)
    if prompt_name is None:
        raise NoStep("forward is given no tokens")
    for position, leaf in enumerate(bindings.counters, len(inputs) - len(bindings.counters)):
        if leaves[leaf][0] != "past":
            raise NoStep("forward takes a number that varies")
        feeds[position] = "past"
    # A size of 1 is fixed in a plan, so the shape of the cache tells that length apart, unless a window keeps one row.
    keeps_one_row = any(huggingface.is_window(feed) and value == 2 for feed, value in leaves)
    fixed = [value for n, (feed, value) in enumerate(leaves) if feed == "past" and n not in bindings.counters]
    if any(value and (value > 1 or keeps_one_row) for value in fixed):
        raise NoStep("it serves only one length of the cache")

    result = apply_changes(binding.outcome_with(outputs, binding.leaves, containers))
    name, feed = (huggingface.ENCODED, "encoded") if is_encoder else (huggingface.LOGITS, "logits")
    if not isinstance(main := dict(_by_path(result)).get(name), torch.Tensor):
        raise NoStep(f"its result has no {name}")
    gives = {feed: _position(main, outputs)}
    # A forward that is given no cache may return one.
    for _, feed, value in (*named(result), *named(kwargs)):
        if is_of_the_cache(feed) and (position := _position(value, outputs)) >= 0:
            gives[str(feed)] = position
    if any(gives.get(feeds[append.input]) != append.output for append in plan.appends):
        raise NoStep("it moves a tensor of the cache to another place")
    takes_cache, gives_cache = any(map(is_of_the_cache, feeds.values())), any(map(is_of_the_cache, gives))
    stage = ENCODE if is_encoder else TOKEN if takes_cache else PROMPT if gives_cache else UNCACHED
    return Step(stage, [feeds[position] for position in range(len(inputs))], gives, prompt_name, options)


def options_among(kwargs: Mapping[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """By their paths, the arguments that are no tensors, differ from forward's defaults, and may change the logits."""
    defaults = {name: one.default for name, one in inspect.signature(module.forward).parameters.items()}
    kept = {name: value for name, value in kwargs.items() if name not in huggingface.NOT_FOR_THE_LOGITS}
    return {
        path: value
        for path, value in _by_path(kept)
        if not (isinstance(value, torch.Tensor) or same_value(value, defaults.get(path)))
    }


def batched_among(feeds: list[str]) -> list[int]:
    """The positions of those that have a row for each prompt."""
    return [position for position, feed in enumerate(feeds) if feed not in ("steps", "past", UNUSED)]


def is_of_the_cache(feed: str | None) -> bool:
    return bool(feed and feed.startswith("cache."))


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
            is_sequence = outline[0] == SEQUENCE
            for name, part in enumerate(outline[2]) if is_sequence else (*outline[2], *outline[3]):
                yield from visit(part, f"{path}.{name}")

    return visit(parts.outline, "")
