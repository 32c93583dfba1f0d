"""Gives each subgraph of a plan a backward subgraph, by tracing autograd over it. Equal subgraphs are traced once."""

import dataclasses
import re
from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.capture.recorder import Recorder
from torch_modcache.capture.trace import failures_explained, laid_out_like, recording, without_mutation
from torch_modcache.capture.watcher import TraceWatcher
from torch_modcache.capture.whole import call_whole
from torch_modcache.errors import CaptureError, NeedsPython
from torch_modcache.passes.channels import prefers_channels_last
from torch_modcache.passes.cut import Cutter, TracedSubgraph
from torch_modcache.passes.operators import eager_reason, is_dense
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import Graph, TensorSpec
from torch_modcache.plan.interpreter import Interpreter
from torch_modcache.plan.plan import Backward, Plan, Subgraph, Training
from torch_modcache.symbolic.derivatives import call_differentiably
from torch_modcache.symbolic.traced import SCOPE, VALUE, Traced

aten = torch.ops.aten
_IN_BACKWARD = (("backward", 0),)


class _Derived(NamedTuple):
    """Nodes belong to one graph that holds both directions."""

    forward: TracedSubgraph
    backward: TracedSubgraph
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    tangents: dict[int, fx.Node]  # by the position of the output
    gradients: dict[int, tuple[fx.Node, list[int]]]  # by the position of the input, with the outputs that reach it
    eager_reason: str


def add_backward(
    plan: Plan, traced: Traced, trainable: list[int], checkpointed: Container[int], watcher: TraceWatcher
) -> Plan:
    followed, numbers = set(trainable), count(plan.value_count)
    known: dict[Any, tuple[list[bool], _Derived | str]] = {}
    subgraphs, derived, live = list(plan.subgraphs), {}, []
    for position, subgraph in enumerate(plan.subgraphs):
        wanted = tuple(value in followed for value in subgraph.reads)
        if not any(wanted):
            continue
        key = (subgraph.graph, wanted, tuple(subgraph.symbols), position in checkpointed)
        if key not in known:
            with internals.DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
                known[key] = _differentiate(plan.graphs[subgraph.graph], subgraph, wanted, key[-1], traced, watcher)
        flags, found = known[key]
        followed |= {value for value, flag in zip(subgraph.writes, flags, strict=True) if flag}
        if isinstance(found, _Derived):
            derived[position] = found
        elif found:
            subgraphs[position] = subgraph._replace(eager_reason=found)
            live.append(position)
    if any(value in followed for update in plan.updates for value in update):
        raise NeedsPython("forward writes a value that has gradients into an input, a weight or a buffer")
    if any(
        flag and value not in followed for flag, (value, _) in zip(traced.differentiable, plan.outputs, strict=True)
    ):
        raise NeedsPython("the result has gradients that do not come from the inputs or weights")

    # What the forward subgraphs save is numbered first, so that a call has no room for the backward subgraphs' values.
    graphs, backward = dict(plan.graphs), {}
    values = {position: _forward_values(subgraphs[position], one, numbers) for position, one in derived.items()}
    for position, one in reversed(derived.items()):
        subgraph, value_of = subgraphs[position], values[position]
        value_of |= {node: next(numbers) for node in (*one.tangents.values(), *one.backward.writes)}
        subgraphs[position] = _subgraph_of(one.forward, subgraph, value_of)
        subgraphs.append(
            _subgraph_of(one.backward, subgraph, value_of)._replace(
                name=f"{subgraph.name} (backward)", eager_reason=one.eager_reason
            )
        )
        graphs |= {cut.graph.digest: cut.graph for cut in (one.forward, one.backward)}
        tangents = [(subgraph.writes[output], value_of[node]) for output, node in one.tangents.items()]
        gradients = [
            (subgraph.reads[read], value_of[node], [value_of[one.tangents[output]] for output in reach])
            for read, (node, reach) in one.gradients.items()
        ]
        backward[str(position)] = Backward(
            len(subgraphs) - 1, subgraph.graph, subgraph.symbols, subgraph.reads, subgraph.writes, tangents, gradients
        )
    training = Training(len(plan.subgraphs), trainable, backward, live, traced.differentiable)
    return dataclasses.replace(
        plan, graphs=graphs, subgraphs=subgraphs, conditions=traced.world.conditions(), training=training
    )


def _forward_values(subgraph: Subgraph, derived: _Derived, numbers: Iterator[int]) -> dict[fx.Node, int]:
    values = dict(zip([*derived.inputs, *derived.outputs], [*subgraph.reads, *subgraph.writes], strict=True))
    return values | {node: next(numbers) for node in derived.forward.writes if node not in values}


def _subgraph_of(cut: TracedSubgraph, model: Subgraph, values: dict[fx.Node, int]) -> Subgraph:
    reads, writes = ([values[node] for node in nodes] for nodes in (cut.reads, cut.writes))
    return model._replace(graph=cut.graph.digest, reads=reads, writes=writes, symbols=cut.symbols)


def _differentiate(
    graph: Graph, subgraph: Subgraph, wanted: Sequence[bool], recomputes: bool, whole: Traced, watcher: TraceWatcher
) -> tuple[list[bool], _Derived | str]:
    """Which outputs have gradients, and their backward graph or why torch's own autograd must serve."""
    world = whole.world
    recorder = Recorder(world, watcher)
    names = dict(zip(graph.symbols, subgraph.symbols, strict=True))
    inputs = [recorder.placeholder(spec.renamed(names)) for spec in graph.inputs]
    fakes = [node.meta[VALUE].requires_grad_(flag) for node, flag in zip(inputs, wanted, strict=True)]
    sizes = {own: evaluate(name, world.sizes) for own, name in names.items()}
    planned = [world.tensor(spec.renamed(names)) for spec in graph.output_specs]
    watcher.scope, watcher.region = (), 0
    with failures_explained(watcher), recording(recorder):
        is_flexible = prefers_channels_last(graph) and subgraph.home == "cpu" and not subgraph.eager_reason
        call = partial(call_whole, _call_channels_last if is_flexible else call_differentiably)
        results = Interpreter(graph).run(fakes, sizes, call)
        # Each output needs a node of its own.
        results = [aten.alias(laid_out_like(one, like)) for one, like in zip(results, planned, strict=True)]
    flags = [result.requires_grad for result in results]
    if subgraph.eager_reason or not any(flags):
        return flags, subgraph.eager_reason if any(flags) else ""
    try:
        with failures_explained(watcher):
            return flags, _derive(recorder, inputs, results, recomputes)
    except CaptureError as error:
        if subgraph.symbols and re.search("SymInt|symbolic sizes", str(error)):  # so a plan with fixed sizes can do it
            raise
        return flags, f"its gradient cannot be traced: {error}"


def _call_channels_last(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The CPU's convolutions would otherwise convert every image there and back, in both directions."""
    if operator is aten.convolution.default and args[0].ndim == 4:
        args[0] = args[0].contiguous(memory_format=torch.channels_last)
    elif operator is aten.native_group_norm.default:  # whose kernel for that layout loses digits to a large mean
        args[0] = args[0].contiguous()
    return call_differentiably(operator, args, kwargs)


def _derive(recorder: Recorder, inputs: list[fx.Node], results: list[torch.Tensor], recomputes: bool) -> _Derived:
    world, watcher = recorder.world, recorder.watcher
    outputs = {position: result for position, result in enumerate(results) if result.requires_grad}
    reached = {position: _leaves_behind(result) for position, result in outputs.items()}
    sources = {
        n: node.meta[VALUE]
        for n, node in enumerate(inputs)
        if any(id(node.meta[VALUE]) in ids for ids in reached.values())
    }
    with world.mode:
        layouts = [TensorSpec.of(torch.empty_like(result), world.name_of) for result in outputs.values()]
    tangents = list(map(recorder.placeholder, layouts))
    watcher.scope = _IN_BACKWARD
    with recording(recorder):
        gradients = torch.autograd.grad(
            list(outputs.values()), list(sources.values()), [node.meta[VALUE] for node in tangents]
        )
        if any(gradient.layout is not torch.strided for gradient in gradients):
            raise CaptureError("it is sparse")
        gradients = tuple(gradient if is_dense(gradient) else gradient.contiguous() for gradient in gradients)
    if recorder.weights or recorder.constants:
        raise CaptureError("it needs a tensor constant")

    def cut_out(wanted: Sequence[fx.Node]) -> Cutter:
        return Cutter(dataclasses.replace(joint, outputs=[(node, None) for node in wanted]), repeats_all_views=True)

    ends: Any = [(recorder.node_of(tensor), None) for tensor in (*results, *gradients)]
    joint = Traced(world, recorder.graph, [], [*inputs, *tangents], [], [], [], ends, {}, "", [])
    if recorder.mutates:
        joint = without_mutation(joint, watcher)
    inputs, tangents = joint.inputs[: len(inputs)], joint.inputs[len(inputs) :]
    nodes = [node for node, _ in joint.outputs]
    written, computed = nodes[: len(results)], nodes[len(results) :]
    cutter = cut_out(nodes)
    # A node is a part of the backward subgraph if autograd made it, or if a gradient flows into it.
    behind = set(tangents)
    for node in joint.graph.nodes:
        if node.meta.get(SCOPE) == _IN_BACKWARD or not behind.isdisjoint(node.all_input_nodes):
            behind.add(node)
    forward = cutter.cut([node for node in cutter.nodes if node not in behind], results_only=recomputes)
    if recomputes:
        cutter = cut_out(computed)
    members = [node for node in cutter.nodes if recomputes or node in behind]
    reach = {n: [output for output, ids in reached.items() if id(fake) in ids] for n, fake in sources.items()}
    return _Derived(
        forward,
        cutter.cut(members),
        inputs,
        written,
        dict(zip(outputs, tangents, strict=True)),
        {n: (node, reach[n]) for n, node in zip(sources, computed, strict=True)},
        next(filter(None, map(eager_reason, members)), "") if members else "it computes nothing",
    )


def _leaves_behind(tensor: torch.Tensor) -> set[int]:
    """The ids of the tensors that its gradient flows to."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        if (function := pending.pop()) is not None and function not in seen:
            seen.add(function)
            pending += [earlier for earlier, _ in function.next_functions]
    return {id(function.variable) for function in seen if hasattr(function, "variable")}
