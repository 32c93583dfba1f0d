"""Turns a traced call into a plan."""

import operator
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import fx

from torch_modcache.passes.arithmetic import arithmetic_of
from torch_modcache.passes.blocks import find_blocks
from torch_modcache.passes.cut import Cutter
from torch_modcache.passes.operators import eager_reason, is_random, sources_of
from torch_modcache.passes.partial_writes import WRITES_IN_PLACE, partial_writes
from torch_modcache.passes.place import HOME, PlacementRequest, place
from torch_modcache.plan.expressions import from_number
from torch_modcache.plan.plan import Output, Plan, Subgraph
from torch_modcache.symbolic.traced import REGION, SCOPE, VALUE, Traced


def split(
    traced: Traced, weight_paths: list[str], constant_digests: list[str], request: PlacementRequest
) -> tuple[Plan, set[int]]:
    """Also returns the positions of the subgraphs that lie inside a checkpoint."""
    cutter = Cutter(traced)
    blocks = find_blocks(cutter)
    placed = place(traced, cutter, blocks, request)
    in_place = set() if torch.is_grad_enabled() else partial_writes(traced)
    reasons: dict[fx.Node, str] = {}
    for node in cutter.nodes:
        if node in in_place:
            reasons[node] = WRITES_IN_PLACE
        elif node.target is operator.getitem:
            reasons[node] = reasons.get(node.all_input_nodes[0], "")
        else:
            reasons[node] = eager_reason(node) or request.declines(node, placed[node][0] or _home_device([node]))
    sources = [*traced.inputs, *(node for node, _ in traced.weights), *(node for node, _ in traced.constants)]
    numbers = {node: number for number, node in enumerate(sources)}
    graphs, arithmetic = {}, []
    subgraphs: list[Subgraph] = []
    names: Counter[str] = Counter()
    sections, checkpointed = _sections(traced, cutter.nodes), set()
    runs = groupby(
        cutter.nodes,
        key=lambda node: (blocks.get(node), node.meta[REGION], placed[node][0], sections[node], node in in_place),
    )
    for (block, region, *_), nodes in runs:
        for members, reason in _separate_eager(list(nodes), reasons):
            cut = cutter.cut(members)
            for node in cut.writes:
                numbers[node] = len(numbers)
            home = _home_device([*cut.writes, *cut.reads])
            # Random draws and custom operators stay where the plain model has them.
            shared = [device for device in placed[members[0]] if all(device in placed[node] for node in members)]
            choices = [HOME, "cpu"] if any(map(eager_reason, members)) or reason == WRITES_IN_PLACE else shared
            name = block[0] if block else _name(members)
            names[name] += 1
            graphs[cut.graph.digest] = cut.graph
            # A write in place only moves a few values, though its result has the size of the whole buffer.
            computing = [node for node in members if node not in in_place]
            arithmetic.append(arithmetic_of(computing, traced.world.name_of))
            checkpointed |= {len(subgraphs)} if region else set()
            subgraphs.append(
                Subgraph(
                    name if names[name] == 1 else f"{name} #{names[name]}",
                    cut.graph.digest,
                    home,
                    list(dict.fromkeys(home if device == HOME else device for device in choices)),
                    [numbers[node] for node in cut.reads],
                    [numbers[node] for node in cut.writes],
                    cut.symbols,
                    reason,
                )
            )

    rename = traced.world.name_of
    outputs = []
    for node, view in traced.outputs:
        layout = view and [[from_number(number, rename) for number in part] for part in view[:2]]
        outputs.append(Output(numbers[node], [*layout, from_number(view[2], rename)] if view and layout else None))
    plan = Plan(
        inputs=traced.input_specs,
        weights=weight_paths,
        constants=constant_digests,
        examples=traced.world.examples,
        conditions=traced.world.conditions(),
        graphs=graphs,
        subgraphs=subgraphs,
        updates=[(numbers[target], numbers[source]) for target, source in traced.updates],
        outputs=outputs,
        numbers={str(position): from_number(number, rename) for position, number in traced.numbers.items()},
        result_digest=traced.result_digest,
        random=any(map(is_random, cutter.nodes)),
        arithmetic=arithmetic,
    )
    return plan, checkpointed


def _sections(traced: Traced, nodes: list[fx.Node]) -> dict[fx.Node, int]:
    """A caller can ask for the gradient of one output with respect to another, so autograd must see what joins them."""
    exposed = {node for (node, _), flag in zip(traced.outputs, traced.differentiable, strict=True) if flag}
    sections, section = {}, 0
    written: set[fx.Node] = set()
    for node in nodes:
        if written and not written.isdisjoint(sources_of(node)):
            section, written = section + 1, set()
        sections[node] = section
        written |= exposed & {node}
    return sections


def _separate_eager(nodes: list[fx.Node], reasons: dict[fx.Node, str]) -> list[tuple[list[fx.Node], str]]:
    """Alternating runs of eager and compiled nodes, as few as their dependencies allow.

    Eager nodes keep their order, and take the even stages. Each node goes to the earliest stage it can, so the
    dropout masks of a block, which depend on no data, are all drawn before it.
    """
    stages: dict[fx.Node, int] = {}
    last_eager = 0

    def earliest(node: fx.Node) -> int:
        stage, sources = 0, list(node.all_input_nodes)
        for source in sources:
            if source in stages:
                stage = max(stage, stages[source])
            elif source >= nodes[0]:  # a repeated view. Any other node without a stage comes from an earlier subgraph.
                sources.extend(source.all_input_nodes)
        return stage

    for node in nodes:
        stage = earliest(node)
        if _feeds_only_draws(node) or reasons[node]:
            stage = last_eager = max(stage + stage % 2, last_eager)
        else:
            stage += 1 - stage % 2
        stages[node] = stage
    runs = [list(run) for _, run in groupby(sorted(nodes, key=stages.__getitem__), key=stages.__getitem__)]
    return [(run, "; ".join(dict.fromkeys(filter(None, map(reasons.get, run))))) for run in runs]


def _feeds_only_draws(node: fx.Node) -> bool:
    return not node.all_input_nodes and bool(node.users) and all(map(is_random, node.users))


def _name(nodes: Sequence[fx.Node]) -> str:
    """The module that holds all the nodes, or else the first and the last module that they run in."""
    scopes = [node.meta[SCOPE] for node in nodes if node.meta[SCOPE]]
    if not scopes:
        return "forward"
    shared = [calls[0] for calls in zip(*scopes, strict=False) if len(set(calls)) == 1]
    if shared:
        return str(shared[-1][0])
    return f"{scopes[0][0][0]} .. {scopes[-1][0][0]}"


def _home_device(nodes: Sequence[fx.Node]) -> str:
    """Where the plain model has these values. CPU scalars mix freely with an accelerator's tensors."""
    values = [node.meta[VALUE] for node in nodes]
    devices = [value.device for value in values if isinstance(value, torch.Tensor)]
    return str(next((device for device in devices if device.type != "cpu"), "cpu"))
