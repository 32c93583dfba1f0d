"""What the splitter needs to know about an operator."""

import operator
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.operators.recurrence import OWN_OPERATORS
from torch_modcache.operators.recurrent_layers import RECURRENT_LAYERS, Layers
from torch_modcache.plan.expressions import SymbolicArgument, example

# Eager kernels that refuse some values, where generated code would read out of bounds or carry on.
# The common indexing operators are not here: backends/inductor/checks.py makes them safe to compile.
_CHECK_THEIR_VALUES = frozenset(
    {
        "binary_cross_entropy",
        "embedding_renorm",
        "index_reduce",
        "masked_scatter",
        "max_unpool2d",
        "max_unpool3d",
        "multi_margin_loss",
        "multilabel_margin_loss_forward",
        "nll_loss2d_forward",
        "nll_loss_forward",
        "put",
        "repeat_interleave",
        "searchsorted",
    }
)
DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
# Factories that take their length as a plain int, under this name. Code could serve only one length.
FIX_THEIR_LENGTH = {
    **{getattr(torch.ops.aten, name).default: "steps" for name in ("linspace", "logspace")},
    **{
        getattr(torch.ops.aten, f"{name}_window").periodic: "window_length"
        for name in ("bartlett", "blackman", "hamming", "hann")
    },
}


def short_name(target: Any) -> str:
    return str(internals.schema(target).name).split("::")[1]


def named_arguments(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    declared = internals.schema(target).arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return {**defaults, **{argument.name: value for argument, value in zip(declared, args, strict=False)}, **kwargs}


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = named_arguments(node.target, node.args, node.kwargs)
    # Attention and recurrent kernels carry the tag for the sake of a dropout that is usually off.
    return all(arguments.get(switch, True) not in (0, False) for switch in ("dropout_p", "dropout", "train"))


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is internals.unsafe_view


def sources_of(node: fx.Node) -> list[fx.Node]:
    """What a node reads, and what those are views of."""
    found = list(node.all_input_nodes)
    for source in found:
        if source.op != "placeholder" and is_view(source):
            found.extend(source.all_input_nodes)
    return found


def is_removable(node: fx.Node) -> bool:
    """Whether leaving it out is unnoticeable when nothing reads it. Others can raise, or advance the generator."""
    if node.target is operator.getitem or is_view(node):
        return True
    if eager_reason(node):
        return False
    tags = getattr(node.target, "tags", ())
    return not node.all_input_nodes or (torch.Tag.pointwise in tags and short_name(node.target) not in DIVISIONS)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their memory with no gap and no overlap."""
    expected = 1
    for stride, size in sorted(zip(map(example, tensor.stride()), map(example, tensor.shape), strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _value_of(node: fx.Node) -> Any:
    return node.meta["val"]


def eager_reason(node: fx.Node) -> str:
    """Why this operator must run on its eager kernel, or ""."""
    target: Any = node.target
    if target is operator.getitem:
        return eager_reason(node.all_input_nodes[0])
    if target.namespace not in ("aten", "prims") and str(target) not in OWN_OPERATORS:
        return f"{target} is a custom operator"
    if is_random(node):
        return "random draws must follow the seed as they do in eager"
    if target in FIX_THEIR_LENGTH and any(isinstance(arg, SymbolicArgument) for arg in node.args):
        return f"only torch's kernel computes {target} for any size"
    if target in RECURRENT_LAYERS and not Layers.of(fx.node.map_arg(node.args, _value_of)).suit_our_kernel:
        return f"{target} is compiled only in float32 on the CPU, and without projections"
    if short_name(target) in _CHECK_THEIR_VALUES or not internals.schema(target).returns:
        return f"{target} checks the values of its input"
    return ""
