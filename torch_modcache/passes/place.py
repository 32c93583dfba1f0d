"""Gives each operator the devices that may run it, in order of preference."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import groupby

import torch
from torch import fx

from torch_modcache.operators.families import ATTENTIONS, aten_name
from torch_modcache.passes.cut import Cutter
from torch_modcache.passes.operators import eager_reason, is_view, sources_of
from torch_modcache.plan.expressions import example
from torch_modcache.symbolic.traced import SCOPE, VALUE, Traced

HOME = ""  # stands for the device on which the plain model runs the operator
Choices = tuple[str, ...]

# An island pays for its transfers with this many multiplications. While islands are few, so that transfers are too,
# one matrix product or a handful of operators will do.
WORK_THAT_PAYS = 2**22
_FEW_ISLANDS, _HANDFUL = 8, 8


@dataclass(frozen=True)
class Candidate:
    budget: int | None
    supports: Callable[[fx.Node], bool]


@dataclass(frozen=True)
class PlacementRequest:
    order: Choices = ()  # empty: where the plain model computes, then the CPU
    pins: Mapping[str, str] = field(default_factory=dict)  # from a pattern of module names to a device
    candidates: Mapping[str, Candidate] = field(default_factory=dict)
    # Why a device's back end leaves an operator to torch's own kernels on that device, or "".
    declines: Callable[[fx.Node, str], str] = lambda node, device: ""
    prefix: str = ""  # the name of the traced module in the wrapped model


def place(
    traced: Traced, cutter: Cutter, blocks: Mapping[fx.Node, object], request: PlacementRequest
) -> dict[fx.Node, Choices]:
    default = request.order or (HOME, "cpu")
    if not request.order and not request.pins:
        return dict.fromkeys(cutter.nodes, default)

    # The rest compute nothing or stay at home, and just go with their neighbour.
    nodes = [
        node for node in cutter.nodes if not (node.target is operator.getitem or is_view(node) or eager_reason(node))
    ]
    pinned = {node: pin for node in nodes if (pin := _pin_of(node, request))}
    choices = {}
    for node in nodes:
        wanted = dict.fromkeys((pinned[node], *default) if node in pinned else default)
        operators = [node, *(view for view in sources_of(node) if view.op != "placeholder" and is_view(view))]
        operators = [item for item in operators if item.target is not operator.getitem]
        able = (name for name in wanted if name == HOME or all(map(request.candidates[name].supports, operators)))
        choices[node] = tuple(able) or (HOME,)
    _spill(choices, blocks, pinned, {node for node, _ in traced.weights}, request)
    _merge_islands(choices, pinned)

    placed: dict[fx.Node, Choices] = {}
    current = choices[nodes[0]] if nodes else (HOME,)
    for _, run in groupby(cutter.nodes, key=blocks.get):
        members = list(run)
        current = next((choices[node] for node in members if node in choices), current)
        for node in members:
            if node not in choices and is_view(node) and _is_of_a_result_there(node, placed, current[0]):
                able = (name for name in current if name == HOME or request.candidates[name].supports(node))
                current = tuple(able) or (HOME,)
            current = placed[node] = choices.get(node, current)
    return placed


def _is_of_a_result_there(view: fx.Node, placed: Mapping[fx.Node, Choices], device: str) -> bool:
    """Torch can make any view of a subgraph's input for the device, but not of what the device computes."""
    return any(placed[node][0] == device for node in sources_of(view) if node in placed and not is_view(node))


def _pin_of(node: fx.Node, request: PlacementRequest) -> str | None:
    """The pattern that matches the innermost module wins, and among those the last."""
    innermost = node.meta[SCOPE][-1][0] if node.meta[SCOPE] else ""
    path = [part for part in f"{request.prefix}.{innermost}".split(".") if part]
    for length in range(len(path), -1, -1):
        name = ".".join(path[:length])
        exact = [device for pattern, device in request.pins.items() if pattern == name]
        matching = [device for pattern, device in request.pins.items() if _first_match(pattern, path) == length]
        if exact or matching:
            return (exact or matching)[-1]
    return None


def _first_match(pattern: str, path: list[str]) -> int | None:
    """`*` also matches dots, so a pattern is taken to name the outermost module that it matches."""
    return next((length for length in range(len(path) + 1) if fnmatchcase(".".join(path[:length]), pattern)), None)


def _spill(
    choices: dict[fx.Node, Choices],
    blocks: Mapping[fx.Node, object],
    pinned: Mapping[fx.Node, str],
    weights: set[fx.Node],
    request: PlacementRequest,
) -> None:
    """Fills each device in the model's order. A block moves whole, so that it still shares its code."""
    held: dict[str, set[fx.Node]] = defaultdict(set)
    for node, device in pinned.items():
        held[device] |= weights.intersection(sources_of(node))
    full: set[str] = set()
    for _, unit in groupby([node for node in choices if node not in pinned], key=lambda node: blocks.get(node, node)):
        members = list(unit)
        while True:
            needs: dict[str, set[fx.Node]] = defaultdict(set)
            for node in members:
                choices[node] = tuple(name for name in choices[node] if name not in full) or (HOME,)
                needs[choices[node][0]] |= weights.intersection(sources_of(node))
            over = {name for name, more in needs.items() if not _fits(held[name] | more, request.candidates.get(name))}
            # What would not fit even on the empty device is no reason to keep the rest off it.
            too_large = {name for name in over if not _fits(needs[name], request.candidates.get(name))}
            for node in members:
                choices[node] = tuple(name for name in choices[node] if name not in too_large) or (HOME,)
            full |= over - too_large
            if not over:
                break
        for name, more in needs.items():
            held[name] |= more


def _fits(weights: set[fx.Node], candidate: Candidate | None) -> bool:
    if candidate is None or candidate.budget is None:
        return True
    return sum(node.meta[VALUE].numel() * node.meta[VALUE].element_size() for node in weights) <= candidate.budget


def _merge_islands(choices: dict[fx.Node, Choices], pinned: Mapping[fx.Node, str]) -> None:
    """A run of operators that does not pay for its transfers joins a neighbour that can take it."""

    def islands() -> list[list[fx.Node]]:
        return [list(run) for _, run in groupby(choices, key=lambda node: choices[node][0])]

    few = len(islands()) <= _FEW_ISLANDS
    changed = True
    while changed:
        changed = False
        runs = islands()
        for position, run in enumerate(runs):
            if _pays(run, few) or any(node in pinned for node in run):
                continue
            neighbours = [choices[other[0]][0] for other in runs[max(position - 1, 0) : position + 2]]
            shared = [name for name in choices[run[0]][1:] if all(name in choices[node] for node in run)]
            if device := next((name for name in shared if name in neighbours), None):
                for node in run:
                    choices[node] = choices[node][choices[node].index(device) :]
                changed = True


def _pays(run: Sequence[fx.Node], few_islands: bool) -> bool:
    products = [work for node in run if (work := _multiplications(node))]
    return sum(products) >= WORK_THAT_PAYS or (few_islands and (bool(products) or len(run) >= _HANDFUL))


def _multiplications(node: fx.Node) -> int:
    """Of a matrix product, convolution or attention. Everything else is bound by memory, as a transfer is."""
    name = aten_name(node.target)
    inputs = [_shape(source) for source in node.args if isinstance(source, fx.Node)]
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        return math.prod(_shape(node)) * inputs[-2][-1]
    if name == "convolution":
        return math.prod(_shape(node)) * math.prod(inputs[1][1:])
    return 2 * math.prod(inputs[0]) * inputs[1][-2] if name in ATTENTIONS else 0


def _shape(node: fx.Node) -> list[int]:
    value = node.meta[VALUE]
    return [example(size) for size in value.shape] if isinstance(value, torch.Tensor) else []
