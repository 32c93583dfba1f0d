"""What capture hands to the splitter."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_modcache.plan.graph import TensorSpec
from torch_modcache.symbolic.symbols import SymbolicWorld

# In each node's meta: its result as a tensor without data, the module calls that it ran under, and its checkpoint.
VALUE, SCOPE, REGION = "val", "scope", "region"
# Where those results have fixed sizes, this says which nodes depend on the sizes of the call.
IS_SIZED_BY_CALL = "is sized by call"

# From the outermost module to the innermost: its name in the model, and a number that tells its calls apart.
Scope = tuple[tuple[str, int], ...]


@dataclass
class Traced:
    """One call as a functional fx graph."""

    world: SymbolicWorld
    graph: fx.Graph
    input_specs: list[TensorSpec]
    inputs: list[fx.Node]
    weights: list[tuple[fx.Node, torch.Tensor]]
    constants: list[tuple[fx.Node, torch.Tensor]]
    updates: list[tuple[fx.Node, fx.Node]]  # (target, source)
    outputs: list[tuple[fx.Node, tuple[Any, Any, Any] | None]]  # with shape, strides and offset for a view
    numbers: dict[int, Any]
    result_digest: str
    differentiable: list[bool]  # for each output
