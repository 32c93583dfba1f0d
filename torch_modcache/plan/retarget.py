"""Rewrites a graph that was traced on one device for another."""

from typing import Any

from torch_modcache.plan.graph import GETITEM, Graph, Node, TensorSpec, find_operator
from torch_modcache.plan.operators import named_arguments


def retarget(graph: Graph, home: str, device: str) -> Graph:
    if home == device:
        return graph
    old_names = (home, home.partition(":")[0])

    def spec(old: TensorSpec) -> TensorSpec:
        return old._replace(device=device) if old.device == home else old

    def argument(old: Any) -> Any:
        return {"device": device} if isinstance(old, dict) and old.get("device") in old_names else old

    nodes, attentions = [], set()
    for number, node in enumerate(graph.nodes, len(graph.inputs)):
        if node.operator.startswith("aten._scaled_dot_product_"):
            attentions.add(number)
            nodes.append(_portable_attention(node))
        elif node.operator == GETITEM and node.args[0]["value"] in attentions:
            # Only the first result is ever read. The others serve the backward pass.
            nodes.append(Node("aten.alias.default", node.args[:1], {}))
        else:
            kwargs = {name: argument(value) for name, value in node.kwargs.items()}
            nodes.append(Node(node.operator, list(map(argument, node.args)), kwargs))
    return Graph(
        graph.symbols, list(map(spec, graph.inputs)), nodes, graph.outputs, list(map(spec, graph.output_specs))
    )


def _portable_attention(node: Node) -> Node:
    """A trace has the kernel that its device chose. This leaves the choice to the next device."""
    given = named_arguments(find_operator(node.operator), node.args, node.kwargs)
    mask = given.get("attn_mask") or given.get("attn_bias")
    args = [given["query"], given["key"], given["value"], mask, given["dropout_p"], given["is_causal"]]
    return Node("aten.scaled_dot_product_attention.default", args, {"scale": given["scale"], "enable_gqa": True})
