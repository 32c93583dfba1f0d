"""Finds the layers of a frozen graph, and what each can take in of the operators around it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.passes.freezing.frozen_layers import (
    Activation,
    Attention,
    Convolution,
    FrozenLayer,
    Linear,
    widening,
)
from torch_modcache.passes.freezing.lookups import round_after_lookups
from torch_modcache.passes.operators import is_view, named_arguments
from torch_modcache.plan.expressions import example
from torch_modcache.symbolic.traced import IS_SIZED_BY_CALL, VALUE

aten = torch.ops.aten
RESHAPES = (aten.view.default, internals.unsafe_view, aten.reshape.default)
# By the operator and its further arguments.
_ACTIVATIONS = {
    (aten.relu.default,): Activation.RELU,
    (aten.hardtanh.default, 0, 6): Activation.RELU6,
    (aten.gelu.default,): Activation.GELU,
    (aten.gelu.default, "none"): Activation.GELU,
    (aten.gelu.default, "tanh"): Activation.GELU_BY_TANH,
    (aten.silu.default,): Activation.SILU,
    (aten.hardswish.default,): Activation.HARDSWISH,
}
# These only move or choose values, so they take bfloat16 as well as float32.
_PASS_VALUES_ON = (*RESHAPES, operator.getitem, aten.clone.default, aten.max_pool2d_with_indices.default)
_FEWEST_LANES = 8
_FEWEST_KEYS_TO_TRAIN = 16  # with fewer, torch's kernel saves the statistics of a hidden row for a row of NaN
_MOST_GROUPED_WEIGHTS = 300_000  # every few pixels read them all, so they must stay in the cache
_LARGEST_EXTENT = 2**15  # of a window, a stride or a padding. The runtime takes the sum of two.
_KERNELS_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NORM, _RESIDUAL = 3, 4  # positions among a Convolution's arguments


class Freezing(NamedTuple):
    constant: set[fx.Node]  # the nodes that depend only on weights
    # True: the native runtime will run the layers. It gets those that its kernels serve, frozen or not.
    has_own_kernels: bool


class _Stored(NamedTuple):
    precision: str
    parts: tuple[Any, Any]  # the numbers and the scales, by feature
    is_lowered: bool


def rewrite(graph: fx.Graph, freezing: Freezing) -> None:
    if freezing.has_own_kernels:
        round_after_lookups(graph)
    layers = [*_linears(graph, freezing), *_convolutions(graph, freezing), *_attentions(graph, freezing)]
    graph.eliminate_dead_code()
    for node in layers:
        layer: Any = node.target
        for pattern in _PATTERNS:
            if (freezing.has_own_kernels or not pattern.needs_our_kernel) and isinstance(layer, pattern.kinds):
                pattern.take_in(node, layer, freezing)
    for node in layers:
        layer = node.target
        layer.keeps_bf16 = freezing.has_own_kernels and layer.may_round and _only_layers_read(node)


def _add(layer: Callable[..., Any], before: fx.Node, *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(layer, args)
    node.meta.update(before.meta)
    return node


def _stored(weight: Any, is_transposed: bool) -> _Stored:
    source = weight.args[0] if is_transposed and weight.target is aten.t.default else weight
    if source.target is widening() and (source is not weight or not is_transposed):
        return _Stored(source.args[0], source.args[1:3], True)
    if is_transposed and source is weight:
        with weight.graph.inserting_after(weight) if weight.op != "placeholder" else _before_the_body(weight.graph):
            source = weight.graph.call_function(aten.t.default, (weight,))
        source.meta[VALUE] = weight.meta[VALUE].t()
    return _Stored("bf16" if weight.meta[VALUE].dtype is torch.bfloat16 else "float32", (source, None), False)


def _before_the_body(graph: fx.Graph) -> Any:
    return graph.inserting_after(graph.find_nodes(op="placeholder")[-1])


def _has_a_kernel(weight: torch.Tensor, stored: _Stored) -> bool:
    dtypes = _KERNELS_DTYPES if stored.is_lowered else _KERNELS_DTYPES[:2]
    return weight.dtype in dtypes and weight.numel() > 0


def _linears(graph: fx.Graph, freezing: Freezing) -> Iterator[fx.Node]:
    constant = freezing.constant
    siblings: dict[Any, list[tuple[Any, _Stored]]] = defaultdict(list)
    for node in list(graph.nodes):
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs and node not in constant:
            *bias, x, weight = node.args
            if constant.issuperset([weight, *bias]) and all(_shape(one) == _shape(weight)[1:] for one in bias):
                stored = _stored(weight, is_transposed=True)
                if freezing.has_own_kernels and not _has_a_kernel(weight.meta[VALUE], stored):
                    continue
                while x.target in RESHAPES:
                    x = x.args[0]
                siblings[x, _shape(weight)[0], len(bias), stored.precision, stored.is_lowered].append((node, stored))
    for members in siblings.values():
        first, stored = members[0]
        layer = Linear(first.meta[VALUE].dtype, stored.precision, stored.is_lowered)
        weights, biases = [one.parts for _, one in members], [one for node, _ in members for one in node.args[:-2]]
        merged = _add(layer, first, first.args[-2], weights, biases)
        for position, (node, _) in enumerate(members):
            with graph.inserting_before(node):
                part = graph.call_function(operator.getitem, (merged, position))
            part.meta.update(node.meta)
            node.replace_all_uses_with(part)
        yield merged


def _convolutions(graph: fx.Graph, freezing: Freezing) -> Iterator[fx.Node]:
    constant = freezing.constant
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        x, source, bias, _, _, _, transposed, _, groups = node.args
        if transposed or node in constant:
            continue
        weight, stored = source.meta[VALUE], _stored(source, is_transposed=False)
        is_live = not constant.issuperset(filter(None, (source, bias)))
        if not _has_a_convolution_kernel(node, stored, is_live) if freezing.has_own_kernels else is_live:
            continue
        may_round = stored.is_lowered or (groups > 1 and _follows_a_lowered_layer(x))
        layer = Convolution(
            weight.dtype, stored.precision, may_round, arguments=node.args[3:], has_live_weights=is_live
        )
        node.replace_all_uses_with(new := _add(layer, node, x, stored.parts, bias, None, None))
        yield new


def has_a_fixed_window(x: fx.Node, source: fx.Node, settings: Any) -> bool:
    """Whether a program can state a convolution of lines or images. The settings go from the stride to the groups."""
    stride, padding, dilation, _, added_padding, groups = settings
    weight = source.meta[VALUE]
    numbers = (*weight.shape[2:], *stride, *padding, *dilation, *added_padding)
    is_fixed = all(type(number) is int for number in (*numbers, groups)) and not source.meta.get(IS_SIZED_BY_CALL)
    is_plain = weight.ndim in (3, 4) and x.meta[VALUE].ndim == weight.ndim and weight.numel() and x.meta[VALUE].numel()
    return bool(is_fixed and is_plain and max(numbers) <= _LARGEST_EXTENT)


def _suits_grouped_kernels(weight: torch.Tensor, groups: int) -> bool:
    """Their vectors run along the features, and hold a part of one group or several whole ones."""
    features, channels = weight.shape[0] // groups, weight.shape[1]
    fills_vectors = features >= _FEWEST_LANES or (_FEWEST_LANES % features == 0 and channels <= features)
    is_depthwise = features == channels == 1
    return (
        fills_vectors and weight.shape[0] >= _FEWEST_LANES and (is_depthwise or weight.numel() <= _MOST_GROUPED_WEIGHTS)
    )


def _has_a_convolution_kernel(node: Any, stored: _Stored, is_live: bool) -> bool:
    x, source, *_, groups = node.args
    weight = source.meta[VALUE]
    if not (
        has_a_fixed_window(x, source, node.args[3:]) and _has_a_kernel(weight, stored) and node.meta[VALUE].numel()
    ):
        return False
    if groups > 1:
        return _suits_grouped_kernels(weight, groups)
    if is_live:
        return stored.precision == "float32"
    # An odd run of bfloat16 is read with one value too many, which would spread a NaN further than torch does.
    return stored.precision != "bf16" or stored.is_lowered or weight.shape[1] * weight.shape[-1] % 2 == 0


def trains_on_our_attention(key: fx.Node) -> bool:
    """In both directions or in neither, since the backward pass must round each score as the forward pass has."""
    return key.meta[VALUE].dtype is torch.float32 and _shape(key)[2] >= _FEWEST_KEYS_TO_TRAIN


def _attentions(graph: fx.Graph, freezing: Freezing) -> Iterator[fx.Node]:
    nodes = graph.find_nodes(op="call_function", target=internals.cpu_attention)
    for node in nodes if freezing.has_own_kernels else ():
        given = named_arguments(node.target, node.args, node.kwargs)
        operands = [source.meta[VALUE] for source in node.all_input_nodes]
        is_served = all(one.dtype in _KERNELS_DTYPES and one.numel() for one in operands)
        saves_statistics = any(item.args[1] for item in node.users)  # for a backward pass
        if saves_statistics:
            is_served &= trains_on_our_attention(given["key"])
        if is_served and not given["dropout_p"] and isinstance(given["scale"], float | None):
            layer = Attention(operands[0].dtype, "float32", _follows_a_lowered_layer(given["query"]))
            _bypass(node, new := _add(layer, node, given))  # fx would keep it, since it can draw
            yield new


def _take_in_padding(node: Any, layer: Convolution, _: Freezing) -> None:
    source = node.args[0]
    if source.target is aten.constant_pad_nd.default and not any(source.args[2:]):
        amounts, rank = source.args[1], source.meta[VALUE].ndim - 2
        if len(amounts) <= 2 * rank and all(type(one) is int and 0 <= one <= _LARGEST_EXTENT for one in amounts):
            layer.added_padding = (*amounts, 0, 0, 0, 0)[:4]
            node.update_arg(0, source.args[0])
            if not source.users:
                node.graph.erase_node(source)


def _take_in_batch_norm(node: fx.Node, layer: Convolution, freezing: Freezing) -> None:
    norm = _only_user(node)
    if norm and norm.target is internals.batch_norm_in_eval and norm.args[0] is node:
        result, is_frozen = _only_user(norm), freezing.constant.issuperset(norm.all_input_nodes[1:])
        if result and result.args[1] == 0 and (is_frozen or layer.has_live_weights):
            norm.prepend(node)  # so that the statistics are ready
            node.update_arg(_NORM, (*norm.args[1:5], norm.args[6]))
            _bypass(result, node)
            node.graph.erase_node(norm)


def _take_in_scaling(node: fx.Node, _: Convolution, freezing: Freezing) -> None:
    """A frozen factor and then a shift for each feature, as detectors write a batch norm that never trains."""

    def operand_of(user: Any, target: Any, source: fx.Node) -> Any:
        if not (user and user.target is target and not user.kwargs and user.args[0] is source):
            return None
        other, result = user.args[1], node.meta[VALUE]
        if not (isinstance(other, fx.Node) and other in freezing.constant):
            return None
        by_feature = [1, _shape(node)[1], *[1] * (result.ndim - 2)]
        fits = _shape(other) in (by_feature, by_feature[1:])
        return other if fits and other.meta[VALUE].dtype is result.dtype is torch.float32 else None

    scaled = _only_user(node)
    if not node.args[_NORM] and (factors := operand_of(scaled, aten.mul.Tensor, node)):
        shifts = operand_of(shifted := _only_user(scaled), aten.add.Tensor, scaled)
        node.update_arg(_NORM, (factors, shifts))
        for done in (shifted, scaled) if shifts else (scaled,):
            _bypass(done, node)


def _take_in_residual(node: fx.Node, _: Convolution, freezing: Freezing) -> None:
    total = _only_user(node)
    if total and total.target is aten.add.Tensor and not total.kwargs and len(total.all_input_nodes) == 2:
        (other,) = (source for source in total.all_input_nodes if source is not node)
        if _kind_of(other) == _kind_of(node):
            total.prepend(node)  # so that the other term is ready
            node.update_arg(_RESIDUAL, other)
            _bypass(total, node)


def _take_in_activation(node: fx.Node, layer: FrozenLayer, _: Freezing) -> None:
    if isinstance(layer, Linear) and len(node.args[1]) > 1:  # type: ignore[arg-type]
        return
    while (after := _only_user(node)) and after.target in (*RESHAPES, operator.getitem):
        node = after
    if after and after.all_input_nodes == [node]:
        key = (after.target, *after.args[1:], *after.kwargs.values())
        if activation := next((one for known, one in _ACTIVATIONS.items() if known == key), None):
            layer.activation = activation
            _bypass(after, node)


class _Pattern(NamedTuple):
    take_in: Callable[[fx.Node, Any, Freezing], None]
    kinds: tuple[type, ...]
    needs_our_kernel: bool


# In the order in which a kernel computes them.
_PATTERNS = [
    _Pattern(_take_in_padding, (Convolution,), needs_our_kernel=True),
    _Pattern(_take_in_batch_norm, (Convolution,), needs_our_kernel=False),
    _Pattern(_take_in_scaling, (Convolution,), needs_our_kernel=True),
    _Pattern(_take_in_residual, (Convolution,), needs_our_kernel=True),
    _Pattern(_take_in_activation, (Convolution, Linear), needs_our_kernel=True),
]


def _follows_a_lowered_layer(node: fx.Node) -> bool:
    while not isinstance(node.target, FrozenLayer) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return isinstance(node.target, FrozenLayer) and node.target.may_round


def _only_layers_read(node: fx.Node) -> bool:
    def takes_bf16(user: fx.Node) -> bool:
        if isinstance(user.target, FrozenLayer):
            return user.target.may_round
        changes_dtype = user.target is aten.view.dtype
        passes_on = user.target in _PASS_VALUES_ON or (user.op == "call_function" and is_view(user))
        return passes_on and not changes_dtype and _only_layers_read(user)

    return all(map(takes_bf16, node.users))


def _bypass(node: fx.Node, source: fx.Node) -> None:
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def _only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _kind_of(node: fx.Node) -> str:
    value = node.meta[VALUE]
    return str((value.shape, value.dtype)) if isinstance(value, torch.Tensor) else ""


def _shape(node: fx.Node) -> list[int]:
    return list(map(example, node.meta[VALUE].shape))
