"""The one table of our kernels. Their operators in torch and their C declarations both follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.plan.recurrence import OWN_OPERATORS

_NAMESPACE = "modcache"
_C_TYPES = {"Tensor": "AtenTensorHandle", "Optional[Tensor]": "AtenTensorHandle*", "int": "int64_t", "bool": "int32_t"}


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str  # the file in this folder that defines it
    parameters: dict[str, str]  # from name to type, as in torch's schemas
    result: Callable[..., torch.Tensor]  # works out the result's shape from arguments without data

    @cached_property
    def overload(self) -> Any:
        """The operator that stands for it in a graph. It is defined on first use, so only a compiler has it."""
        name = f"{_NAMESPACE}_{self.name}"
        parameters = ", ".join(f"{kind} {parameter}" for parameter, kind in self.parameters.items())
        torch.library.define(f"{_NAMESPACE}::{name}", f"({parameters}) -> Tensor")
        torch.library.register_fake(f"{_NAMESPACE}::{name}", self.result)
        return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _linear_result(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _convolution_result(
    x: torch.Tensor, panels: torch.Tensor, bias: torch.Tensor, residual: Any, down: int, across: int, relu: bool
) -> torch.Tensor:
    height, width = (x.shape[1] - panels.shape[1]) // down + 1, (x.shape[2] - panels.shape[2]) // across + 1
    return x.new_empty(x.shape[0], height, width, bias.shape[0])


LINEAR = Kernel("linear", "float32.cpp", {"x": "Tensor", "weight": "Tensor", "bias": "Tensor?"}, _linear_result)
CONVOLUTION = Kernel(
    "convolution",
    "float32.cpp",
    {"x": "Tensor", "panels": "Tensor", "bias": "Tensor", "residual": "Tensor?"}
    | {"down": "int", "across": "int", "relu": "bool"},
    _convolution_result,
)


def sources() -> dict[Any, str]:
    """For each operator, the file that defines its kernel. Those that plans name are defined along with plans."""
    return {kernel.overload: kernel.source for kernel in (LINEAR, CONVOLUTION)} | dict.fromkeys(
        OWN_OPERATORS.values(), "recurrence.cpp"
    )


def declaration(operator: Any) -> str:
    """Of the C function, under the name by which AOTInductor calls the operator."""
    schema = internals.schema(operator)
    parameters = [*(_C_TYPES[str(one.type)] for one in schema.arguments), *["AtenTensorHandle*"] * len(schema.returns)]
    return f"AOTITorchError aoti_torch_cpu_{schema.name.partition('::')[2]}({', '.join(parameters)})"


def sources_needed_by(module: torch.fx.GraphModule) -> list[str]:
    called = {node.target for node in module.graph.nodes}
    return sorted({source for operator, source in sources().items() if operator in called})
