"""Joins a depthwise layer with the layers before and after it, whose wide results then never leave the cache."""

from typing import Any

from torch import fx

from torch_modcache.native.lowering.kernel_steps import KernelStep, add_step
from torch_modcache.native.lowering.layers import LayerStep
from torch_modcache.symbolic.traced import VALUE


def join_chains(graph: fx.Graph) -> None:
    nodes: list[Any] = list(graph.nodes)
    for node in nodes:
        if not (node.users and _can_be_a_link(node) and node.target.kind == "depthwise"):
            continue
        before, after = node.args[0], next(iter(node.users))
        links = [before, node] if _leads_only_to(before, node) else [node]
        links += [after] if _leads_only_to(node, after) and after.target.window.is_pointwise else []
        if len(links) > 1:
            words = [word for link in links for word in (";", link.target.kind, *link.args[1:], *link.target.settings)]
            chain = add_step(links[-1], KernelStep("chain"), [links[0].args[0], *words[1:]], links[-1].meta[VALUE])
            links[-1].replace_all_uses_with(chain)
            for link in reversed(links):
                graph.erase_node(link)


def _can_be_a_link(node: Any) -> bool:
    if not (isinstance(step := node.target, LayerStep) and node.meta[VALUE].ndim == 4):
        return False
    window = step.window
    # Otherwise int8 has one range for the whole image.
    takes_bands = step.kind in ("float32", "bf16", "depthwise") or (window.is_pointwise and step.kind != "grouped")
    return takes_bands and max(window.top, window.bottom) < window.height and step.dtype != "float16"


def _leads_only_to(node: Any, user: Any) -> bool:
    if not (_can_be_a_link(node) and _can_be_a_link(user) and list(node.users) == [user]):
        return False
    *_, residual = node.args
    return node not in user.args[1:] and not residual
