"""Torch's C interface cannot pass a plain number as an operand. With a tensor in its place, a call needs no Python."""

from typing import Any

import torch
from torch import fx

from torch_modcache.native.lowering.fusion import Values
from torch_modcache.native.lowering.moves import scalar
from torch_modcache.native.lowering.writer import Unsupported
from torch_modcache.plan.graph import Node
from torch_modcache.symbolic.traced import VALUE

# Each operator of two tensors, with those that it can stand for.
_STAND_FOR = {
    "div.Tensor_mode": "div.Tensor_mode div.Scalar_mode",
    "floor_divide.default": "floor_divide.default floor_divide.Scalar",
    "fmod.Tensor": "fmod.Tensor fmod.Scalar",
    "remainder.Tensor": "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    "pow.Tensor_Tensor": "pow.Scalar",
}
_OF_TENSORS = {f"aten.{name}": f"aten.{general}" for general, names in _STAND_FOR.items() for name in names.split()}
# Torch converts the number to the result's dtype before it computes. With a narrower float it does not always.
_EXACT_DTYPES = (torch.float32, torch.int64, torch.int32)


def write_without_numbers(node: Any, values: Values) -> bool:
    """False if it has written no step for the node."""
    operator = _OF_TENSORS.get(str(node.target))
    if operator is None or (dtype := node.meta[VALUE].dtype) not in _EXACT_DTYPES:
        return False
    try:
        operands = [values[one] if isinstance(one, fx.Node) else scalar(values.writer, one, dtype) for one in node.args]
    except Unsupported:
        return False
    call = Node(operator, [{"value": 0}, {"value": 1}], dict(node.kwargs))
    (values.slots[node],) = values.writer.torch_step(call, operands, 1)
    return True
