"""The steps for attention. It looks behind the keys and values, for copies that the kernels can do without."""

from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.native.lowering.kernel_steps import KernelStep, add_step_with_results, replace_results
from torch_modcache.native.lowering.terms import dtype_name
from torch_modcache.native.lowering.typed_graph import used_items
from torch_modcache.passes.freezing.frozen_layers import Attention
from torch_modcache.passes.freezing.patterns import trains_on_our_attention
from torch_modcache.passes.operators import named_arguments
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten
_MOST_QUERIES_OF_DECODING = 4


class KeysAndValues(NamedTuple):
    key: fx.Node
    value: fx.Node
    new_key: fx.Node | None = None
    new_value: fx.Node | None = None


def lower_attention(node: Any, layer: Attention) -> None:
    (given,) = node.args
    rows = _without_copies(given["query"], given["key"], given["value"])
    may_round = layer.may_round or layer.dtype is torch.bfloat16
    step = KernelStep("attention", (given["scale"], bool(given["is_causal"]), may_round, dtype_name(layer.kept_dtype)))
    examples = node.meta[VALUE][: 1 + (1 in used_items(node))]  # the second is for a backward pass
    replace_results(node, add_step_with_results(node, step, [given["query"], *rows, given["attn_mask"]], examples))


def lower_attention_gradients(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=internals.cpu_attention_gradients):
        given = named_arguments(node.target, node.args, node.kwargs)
        examples = [source.meta[VALUE] for source in node.all_input_nodes]
        is_served = trains_on_our_attention(given["key"]) and all(one.numel() for one in examples)
        if is_served and not given["dropout_p"] and isinstance(given["scale"], float | None):
            operands = [given[name] for name in ("query", "key", "value", "attn_mask", "out", "logsumexp", "grad_out")]
            step = KernelStep("attention_gradients", (given["scale"], bool(given["is_causal"])))
            replace_results(node, add_step_with_results(node, step, operands, node.meta[VALUE]))


def _without_copies(query: fx.Node, key: fx.Node, value: fx.Node) -> KeysAndValues:
    """Each head once, where a group of queries shares it. In decoding, also a cache apart from its new rows."""
    shared_key, shared_value = _before_repeating(key), _before_repeating(value)
    if _shape(shared_key)[1] == _shape(shared_value)[1]:
        key, value = shared_key, shared_value
    keys, values = _before_joining(key), _before_joining(value)
    is_decoding = _shape(query)[2] <= _MOST_QUERIES_OF_DECODING
    if is_decoding and keys and values and _shape(keys[0])[:3] == _shape(values[0])[:3]:
        return KeysAndValues(keys[0], values[0], keys[1], values[1])
    return KeysAndValues(key, value)


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta[VALUE].shape)


def _source(node: Any, operator: Any) -> Any:
    return node.args[0] if node and node.target is operator else None


def _before_repeating(node: fx.Node) -> fx.Node:
    grouped = _source(node, aten.reshape.default)
    grouped = _source(grouped, aten.clone.default) or grouped
    single = _source(grouped, aten.expand.default)
    while single and single.target in (aten.slice.Tensor, aten.alias.default) and _leaves_nothing_out(single):
        single = single.args[0]
    source = _source(single, aten.unsqueeze.default)
    if source is None or len(_shape(grouped)) != 5:
        return node
    batch, heads, repeats, positions, depth = _shape(grouped)
    shapes = [(batch, heads, positions, depth), (batch, heads, 1, positions, depth)]
    is_repeated = [_shape(source), _shape(single)] == shapes
    return source if is_repeated and _shape(node) == (batch, heads * repeats, positions, depth) else node


def _leaves_nothing_out(view: Any) -> bool:
    return view.target is aten.alias.default or (view.args[2:] == (0, 2**63 - 1) and not view.kwargs)


def _before_joining(node: Any) -> list[fx.Node]:
    parts = _source(node, aten.cat.default) or ()
    kinds = [(part.meta[VALUE].dtype, part.meta[VALUE].ndim) for part in parts]
    is_pair = kinds == [(node.meta[VALUE].dtype, 4)] * 2
    return list(parts) if is_pair and node.args[1:] in ((2,), (-2,)) else []
