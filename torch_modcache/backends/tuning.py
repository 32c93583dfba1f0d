"""Choices of kernel that Inductor does not make well when weights are inputs."""

from typing import Any

import torch

from torch_modcache import internals
from torch_modcache.backends import host
from torch_modcache.plan.expressions import example

aten = torch.ops.aten
# Multiplications below which oneDNN's fixed cost of a call outweighs its faster kernel.
_SMALLEST_PRODUCT = 2**19


def faster_equivalent(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Calls the operator, or one that gives the same result sooner on this CPU."""
    if operator in (aten.mm.default, aten.addmm.default) and not kwargs and _prefers_onednn():
        *bias, x, transposed = args
        work = example(x.shape[0]) * example(transposed.numel())
        is_linear = example(transposed.stride(0)) == 1 and all(b.shape == transposed.shape[1:] for b in bias)
        if is_linear and x.is_cpu and x.dtype is torch.float32 and work >= _SMALLEST_PRODUCT:
            return internals.onednn_linear(x, transposed.t(), bias[0] if bias else None, "none", [], "")
    return operator(*args, **kwargs)


def allow_live_weights() -> None:
    """Inductor lowers oneDNN's linear only for constant weights. This changes that for the whole compiler process."""
    if _prefers_onednn():
        lowerings = internals.lowerings
        lowerings[internals.onednn_linear] = lambda *args: internals.TensorBox.create(
            internals.LinearUnary.create(*args)
        )


def _prefers_onednn() -> bool:
    """MKL, which torch multiplies matrices with, leaves its best kernels unused on AMD's processors."""
    return (
        host.cpu_vendor() == "AuthenticAMD"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def options_for(module: torch.fx.GraphModule) -> dict[str, Any]:
    """Channels-last convolutions copy their weights on every call, which pays only if activations are far larger."""
    convolutions = module.graph.find_nodes(op="call_function", target=aten.convolution.default)
    weights = sum(example(node.args[1].meta["val"].numel()) for node in convolutions)
    activations = sum(example(node.meta["val"].numel()) for node in convolutions)
    on_cpu = all(node.meta["val"].is_cpu for node in convolutions)
    return {"layout_optimization": False} if on_cpu and activations < 2 * weights else {}
