"""Finds the repeated blocks that are worth compiling once."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

from torch import fx

from torch_modcache.passes.cut import Cutter
from torch_modcache.passes.operators import is_view
from torch_modcache.symbolic.traced import SCOPE

# A library takes about as long to build, however small, as this many more operators in one that exists.
_LIBRARY_COST = 100
# Below this, a call into a library of its own costs more than the block's work can repay.
_SMALLEST_BLOCK = 3

ModuleCall = tuple[str, int]


def find_blocks(cutter: Cutter) -> dict[fx.Node, ModuleCall]:
    """The module call that each node is cut out with. Nodes outside every block are absent."""
    calls: dict[ModuleCall, list[fx.Node]] = defaultdict(list)
    for node in cutter.nodes:
        for call in node.meta[SCOPE]:
            calls[call].append(node)

    # Comparing operators first is cheap, and spares most calls from being cut out to be compared.
    candidates = [call for call, nodes in calls.items() if _work(nodes) >= _SMALLEST_BLOCK]
    alike = _repeats(candidates, lambda call: tuple(node.target for node in calls[call]))
    blocks: dict[fx.Node, ModuleCall] = {}
    for group in sorted(alike, key=lambda group: -_work(calls[group[0]])):
        free = [call for call in group if not any(node in blocks for node in calls[call])]
        for equal in _repeats(free, lambda call: cutter.cut(calls[call]).graph.digest):
            proposal = blocks | {node: call for call in equal for node in calls[call]}
            added_libraries = 1 + _gaps(cutter.nodes, proposal) - _gaps(cutter.nodes, blocks)
            saved = _work(calls[equal[0]]) * (len(equal) - 1)
            # A stack of layers is cut even when it is short: its block then serves every depth of the model.
            is_stack = added_libraries <= 2 and saved >= max(2 * _SMALLEST_BLOCK, _work(cutter.nodes) / 4)
            if is_stack or saved >= _LIBRARY_COST * max(added_libraries, 1):
                blocks = proposal
    return blocks


def _repeats(calls: Sequence[ModuleCall], key: Callable[[ModuleCall], Hashable]) -> list[list[ModuleCall]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return [group for group in groups.values() if len(group) > 1]


def _work(nodes: Sequence[fx.Node]) -> int:
    return sum(node.target is not operator.getitem and not is_view(node) for node in nodes)


def _gaps(nodes: Sequence[fx.Node], blocks: dict[fx.Node, ModuleCall]) -> int:
    """How many different runs of operators lie between the blocks."""
    runs = groupby(nodes, key=blocks.__contains__)
    return len({tuple(node.target for node in run) for in_block, run in runs if not in_block})
