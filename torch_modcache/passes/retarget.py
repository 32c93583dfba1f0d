"""Rewrites a graph that was traced on one device for another."""

import dataclasses
from typing import Any

from torch_modcache.operators import attention
from torch_modcache.operators.families import ATTENTION_BACKWARDS, ATTENTION_KERNELS, aten_name
from torch_modcache.passes.operators import named_arguments
from torch_modcache.plan.graph import GETITEM, Graph, Node, TensorSpec, find_operator


def retarget(graph: Graph, home: str, device: str) -> Graph:
    return graph if home == device else portable(graph, home, device)


def portable(graph: Graph, home: str, device: str) -> Graph:
    """Also for a device of the same name, which on another machine may be of another kind."""
    old_names = (home, home.partition(":")[0])

    def spec(old: TensorSpec) -> TensorSpec:
        return old._replace(device=device) if old.device == home else old

    def argument(old: Any) -> Any:
        return {"device": device} if isinstance(old, dict) and old.get("device") in old_names else old

    output_specs = list(map(spec, graph.output_specs))
    written = dict(zip(graph.outputs, output_specs, strict=True))
    nodes, attentions = [], {}
    # A trace has the attention kernel that its own device chose. The next device may not have that one.
    for number, node in enumerate(graph.nodes, len(graph.inputs)):
        if aten_name(node.operator) in ATTENTION_BACKWARDS:
            nodes.append(_attention_backward(_arguments_of(node)))
        elif aten_name(node.operator) in ATTENTION_KERNELS:
            attentions[number] = _arguments_of(node)
            nodes.append(_attention(attentions[number]))
        elif node.operator == GETITEM and node.args[0]["value"] in attentions:
            nodes.append(_result_of_attention(node, attentions[node.args[0]["value"]], written.get(number)))
        else:
            kwargs = {name: argument(value) for name, value in node.kwargs.items()}
            nodes.append(Node(node.operator, list(map(argument, node.args)), kwargs))
    return dataclasses.replace(graph, inputs=list(map(spec, graph.inputs)), nodes=nodes, output_specs=output_specs)


def _arguments_of(node: Node) -> dict[str, Any]:
    given = named_arguments(find_operator(node.operator), node.args, node.kwargs)
    return {**given, "mask": given.get("attn_mask") or given.get("attn_bias")}


def _attention(given: dict[str, Any]) -> Node:
    args = [given[name] for name in ("query", "key", "value", "mask", "dropout_p", "is_causal")]
    return Node("aten.scaled_dot_product_attention.default", args, {"scale": given["scale"], "enable_gqa": True})


def _attention_backward(given: dict[str, Any]) -> Node:
    """Attention with dropout draws, so it runs under torch's own autograd and never gets here."""
    tangent = given.get("grad_out") or given["grad_out_"]
    args = [given[name] for name in ("query", "key", "value", "mask", "is_causal", "scale")]
    return Node(attention.GRADIENTS, [tangent, *args], {})


def _result_of_attention(node: Node, given: dict[str, Any], saved: TensorSpec | None) -> Node:
    """The first result is attention's own. The others matter only where they are saved for a backward subgraph."""
    source, position = node.args
    if position == 0 or saved is None:
        return Node("aten.alias.default", [source], {})
    shape = [size if isinstance(size, int) else {"size": size} for size in saved.shape]
    if position == 1:
        args = [given[name] for name in ("query", "key", "mask", "is_causal", "scale")]
        return Node(attention.STATISTICS, [*args, shape], {})
    # The rest is the state of a generator, which only dropout uses.
    return Node("aten.zeros.default", [shape], {"dtype": {"torch": saved.dtype}, "device": {"device": saved.device}})
