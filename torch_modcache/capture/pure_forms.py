"""Changes in place that nothing else can see, such as a ReLU straight after a convolution.

They are recorded as pure operators at once, which spares most models the replay that removes mutation.
"""

import operator
from typing import Any

import torch
from torch import fx

from torch_modcache.operators.families import BATCH_NORMS, aten_name
from torch_modcache.plan.expressions import example
from torch_modcache.symbolic.traced import VALUE

aten = torch.ops.aten
_PURE_FORMS = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    **{
        getattr(aten, f"{name}_").default: getattr(aten, name).default
        for name in ("relu", "silu", "hardtanh", "hardswish", "leaky_relu")
    },
}
_GIVE_NEW_MEMORY = BATCH_NORMS | {"convolution", "addmm", *map(aten_name, _PURE_FORMS.values())}


def pure_form(func: Any, changed: Any) -> Any:
    """None unless the changed value is new, and nothing has read or viewed it yet."""
    if func not in _PURE_FORMS or not isinstance(changed, fx.Node) or changed.users:
        return None
    maker = changed.all_input_nodes[0] if changed.target is operator.getitem else changed
    return _PURE_FORMS[func] if maker.op == "call_function" and aten_name(maker.target) in _GIVE_NEW_MEMORY else None


def can_stand_for(result: torch.Tensor, changed: torch.Tensor) -> bool:
    """A pure operator chooses its own dtype and strides."""
    ours, theirs = ([*map(example, one.shape), *map(example, one.stride()), one.dtype] for one in (result, changed))
    return ours == theirs


def replace_value(node: fx.Node, value: torch.Tensor) -> None:
    """Also among its maker's results, if it is one of several."""
    old, node.meta[VALUE] = node.meta[VALUE], value
    if node.target is operator.getitem:
        meta = node.all_input_nodes[0].meta
        meta[VALUE] = tuple(value if one is old else one for one in meta[VALUE])
