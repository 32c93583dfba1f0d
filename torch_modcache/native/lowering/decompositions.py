"""Operators that become several others, which can be prepared ahead or fused with their neighbours."""

from typing import Any

import torch
from torch import fx

from torch_modcache import internals
from torch_modcache.native.lowering.terms import FLOATS
from torch_modcache.native.lowering.typed_graph import recorded, used_items
from torch_modcache.operators.quantizing import Weight
from torch_modcache.passes.freezing.frozen_layers import factors_and_shifts, widening
from torch_modcache.symbolic.traced import VALUE


def decompose(graph: fx.Graph) -> None:
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=widening()):  # of weights that no layer has taken
        node.replace_all_uses_with(recorded(_widened, node, *node.args))
    for node in graph.find_nodes(op="call_function", target=internals.batch_norm_in_eval):
        items = used_items(node)
        if list(items) == [0] and node.all_input_nodes[0].meta[VALUE].dtype in FLOATS:
            result = recorded(_batch_norm, node, *node.args)
            for item in items[0]:
                item.replace_all_uses_with(result)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.baddbmm.default):
        factors = [node.kwargs.get(name, 1) for name in ("beta", "alpha")]
        # A narrower float would be rounded twice. With an alpha of zero, some of torch's kernels skip the product.
        if node.meta[VALUE].dtype is torch.float32 and all(type(one) in (int, float) for one in factors) and factors[1]:
            node.replace_all_uses_with(recorded(_added_product, node, *node.args, *factors))
    graph.eliminate_dead_code()


def _widened(precision: str, numbers: torch.Tensor, scales: Any, dtype: torch.dtype) -> torch.Tensor:
    return Weight(precision, numbers, scales).widened(dtype)


def _added_product(added: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: float, alpha: float) -> Any:
    product = torch.bmm(left, right)
    product = product if alpha == 1 else product * alpha
    return product.add(added, alpha=beta) if beta else product


def _batch_norm(x: torch.Tensor, gain: Any, shift: Any, mean: Any, variance: Any, _: float, epsilon: float) -> Any:
    factors, shifts = factors_and_shifts(None, gain, shift, mean, variance, epsilon)
    for _ in range(x.ndim - 2):
        factors, shifts = factors.unsqueeze(-1), shifts.unsqueeze(-1)
    return (x.float() * factors + shifts).to(x.dtype)
