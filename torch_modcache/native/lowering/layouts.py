"""Where a program must keep the layouts of the plain model. Elsewhere its values lie as its kernels find best."""

import operator

import torch
from torch import fx

from torch_modcache.native.lowering.fusion import is_plain
from torch_modcache.native.lowering.terms import FUSED_DTYPES
from torch_modcache.passes.operators import is_dense, is_view, short_name
from torch_modcache.symbolic.traced import VALUE

MOVABLE_DTYPES = (*FUSED_DTYPES, torch.float64)  # that the library can copy
# These read their first operand's memory as it lies.
_READ_MEMORY = frozenset({"as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias"})
# These need a start that is a multiple of their own element's size.
_READ_OTHER_ELEMENTS = frozenset({"view", "view_copy", "view_as_complex", "view_as_complex_copy"})
# Many of torch's inner operators trust their callers to have made operands contiguous. These do not.
_TAKE_ANY_LAYOUT = frozenset(
    """
    _adaptive_avg_pool2d _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _upsample_nearest_exact2d addmm amax amin argmax argmin avg_pool2d baddbmm bmm cat convolution convolution_backward
    cumsum flip gather index index_select max_pool2d_with_indices mean mm native_batch_norm_backward reflection_pad2d
    replication_pad2d roll stack sum upsample_bicubic2d upsample_bilinear2d upsample_nearest2d
    """.split()  # noqa: SIM905
)


def _name(node: fx.Node) -> str:
    return short_name(node.target) if hasattr(node.target, "namespace") else ""


def depends_on_layouts(graph: fx.Graph) -> bool:
    """Whether an operator reads memory beyond its own operand, which no copy of that operand would have.

    So does one that reads the memory of a tensor which the library cannot lay out, such as a complex one.
    """
    own = (node.all_input_nodes[0] for node in graph.nodes if needs_own_memory(node))
    sources = (node.all_input_nodes[0] for node in graph.nodes if _name(node) in _READ_MEMORY)
    return not all(is_plain(one.meta[VALUE], MOVABLE_DTYPES) for one in own) or any(
        one.op == "placeholder" or is_view(one) or one.target is operator.getitem or not is_dense(one.meta[VALUE])
        for one in sources
    )


def needs_own_memory(node: fx.Node) -> bool:
    """For its first operand."""
    return _name(node) in _READ_MEMORY or _name(node) in _READ_OTHER_ELEMENTS


def takes_any_layout(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or _name(node) in _TAKE_ANY_LAYOUT or (is_view(node) and not needs_own_memory(node))


def order_of(example: torch.Tensor) -> list[int]:
    """The dimensions from the outermost. Those that do not move the address keep their usual place."""
    moving = [dim for dim in range(example.ndim) if example.shape[dim] > 1 and example.stride(dim)]
    by_stride = iter(sorted(moving, key=example.stride, reverse=True))
    return [next(by_stride) if dim in moving else dim for dim in range(example.ndim)]
