"""The operators for which Inductor's code calls torch's own kernel, and generates none."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.passes.operators import named_arguments, short_name
from torch_modcache.plan.expressions import example
from torch_modcache.process.patches import REMOVED, entries_replaced
from torch_modcache.symbolic.compositions import python_versions_replaced


def _arguments(node: fx.Node) -> dict[str, Any]:
    """By name, with tensors that have no data."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    return named_arguments(node.target, args, kwargs)


def _always(node: fx.Node) -> bool:
    return True


def _is_on_cpu(node: fx.Node) -> bool:
    return bool(node.all_input_nodes[0].meta["val"].is_cpu)


def _rounds_up(node: fx.Node) -> bool:
    return bool(_arguments(node)["ceil_mode"])


def _flattens(node: fx.Node) -> bool:
    return _arguments(node)["dim"] is None and _arguments(node)["self"].ndim > 1


def _gives_floats(node: fx.Node) -> bool:
    return bool(node.meta["val"].is_floating_point())


def _floors_floats(node: fx.Node) -> bool:
    floors = short_name(node.target) == "floor_divide" or node.kwargs.get("rounding_mode") == "floor"
    return floors and _gives_floats(node)


def _has_its_indices_used(node: fx.Node) -> bool:
    return any(item.args[1] == 1 and item.users for item in node.users)


def _has_dynamic_image(node: fx.Node) -> bool:
    given = _arguments(node)
    sizes = [
        *given["self"].shape[-int(short_name(node.target).partition("pool")[2][0]) :],
        *given.get("output_size", ()),
    ]
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _has_fractional_scale(node: fx.Node) -> bool:
    return any(name.startswith("scale") and value and example(value) % 1 for name, value in _arguments(node).items())


# Each has a test of whether a call needs torch's kernel. `make conformance` finds the candidates.
_NEED_TORCHS_KERNEL: list[tuple[str, Callable[[fx.Node], bool]]] = [
    # Generated code adds from several threads, or sums a channels-last image column by column, which is slow.
    ("embedding_dense_backward _native_batch_norm_legit_functional native_batch_norm_backward", _is_on_cpu),
    # Its formulas, such as exp(x) - 1, lose a tiny x.
    ("atanh celu elu erf expm1", _always),
    # It rounds the quotient first, so that 1.0 // 0.1 is 10 and not 9.
    ("div floor_divide", _floors_floats),
    # It lets an infinite divisor spoil the result.
    ("remainder", _gives_floats),
    # It lets NaN or infinity through to other places.
    ("hardswish_backward logit_backward smooth_l1_loss_backward soft_margin_loss_backward", _always),
    ("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d", _always),
    # It leaves the scale out.
    ("upsample_nearest2d_backward", _always),
    # It divides by the whole window where a part of it is outside the image.
    ("avg_pool2d_backward avg_pool3d_backward", _rounds_up),
    # It gives the position in memory.
    ("argmax argmin", _flattens),
    # Of several NaNs it picks the first, and torch the last.
    ("max_pool2d_with_indices max_pool3d_with_indices", _has_its_indices_used),
    ("adaptive_max_pool2d adaptive_max_pool3d", _always),
    # Its code would serve one size.
    ("_adaptive_avg_pool2d _adaptive_avg_pool2d_backward", _has_dynamic_image),
    ("_adaptive_avg_pool3d _adaptive_avg_pool3d_backward", _has_dynamic_image),
    # Its lowering is for GPUs, and for bfloat16.
    ("_grouped_mm", _always),
    # It lacks the kernels' cases for an output of the input's size, or twice that.
    ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", _has_fractional_scale),
    ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", _has_fractional_scale),
]
_TESTS = {name: test for names, test in _NEED_TORCHS_KERNEL for name in names.split()}

# Even the most cautious build generates these. They are simple, and Inductor's own copies and casts are made of them.
_ALWAYS_GENERATED = frozenset(
    """
    _to_copy _unsafe_view add all any arange bitwise_and bitwise_not bitwise_or cat clone copy div empty empty_like
    empty_strided eq full full_like ge gt le logical_and logical_not logical_or lt mul ne neg new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like round rsub scalar_tensor stack sub where zeros
    zeros_like
    """.split()  # noqa: SIM905
)
# Inductor calls torch's kernels for these by itself.
_NEVER_GENERATED = frozenset({"addmm", "baddbmm", "bmm", "convolution", "mm"})


def known_to_differ(module: fx.GraphModule) -> set[Any]:
    tested = [(node, _TESTS.get(short_name(node.target))) for node in _computing_nodes(module)]
    return {node.target for node, test in tested if test and test(node)}


def all_but_the_simplest(module: fx.GraphModule) -> set[Any]:
    operators = {node.target for node in _computing_nodes(module)}
    return {one for one in operators if short_name(one) not in _ALWAYS_GENERATED | _NEVER_GENERATED}


def _computing_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in module.graph.nodes:
        is_aten = isinstance(node.target, internals.OpOverload) and node.target.namespace == "aten"
        if is_aten and not node.target.is_view and isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
            yield node


def _call_to(operator: Any) -> Callable[..., Any]:
    """The lowering that calls the kernel."""
    declared = internals.schema(operator).arguments
    call = internals.fallback_handler(operator, add_to_fallback_set=False)
    # Generated code and the dispatcher disagree on a call that leaves a keyword argument to its default.
    defaults = {one.name: one.default_value for one in declared if one.kwarg_only and one.default_value is not None}

    def lowering(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for position, argument in enumerate(declared[: len(args)]):
            if str(argument.type) == "Tensor" and isinstance(args[position], int | float):  # as in `x // 2`
                make = internals.lowerings[torch.ops.aten.scalar_tensor.default]
                given[position] = make(args[position], dtype=args[0].get_dtype(), device=args[0].get_device())
        return call(*given, **defaults | kwargs)

    return lowering


@contextmanager
def left_to_torch(operators: Collection[Any]) -> Iterator[None]:
    """The caller must hold the tracing lock."""
    removed = dict.fromkeys(operators, REMOVED)
    calls = {operator: _call_to(operator) for operator in operators}
    strides = dict.fromkeys(operators, internals.keep_traced_strides)
    with ExitStack() as stack:
        stack.callback(internals.decompositions_in_use.cache_clear)
        stack.enter_context(python_versions_replaced(removed))
        stack.enter_context(entries_replaced(internals.decompositions, removed))
        stack.enter_context(entries_replaced(internals.lowerings, calls))
        stack.enter_context(entries_replaced(internals.layout_constraints, strides))
        internals.decompositions_in_use.cache_clear()
        yield
