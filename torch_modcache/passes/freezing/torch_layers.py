"""Frozen layers on torch's own operators, for the back ends that compile them."""

from typing import Any

import torch
from torch.nn import functional

from torch_modcache import internals
from torch_modcache.operators.quantizing import Weight
from torch_modcache.plan.expressions import example

aten = torch.ops.aten
# CUDA's int8 product takes only more rows than this, and other sizes that are a multiple of 8.
_FEW_ROWS = 16


def linear(x: torch.Tensor, weight: Weight, bias: Any) -> torch.Tensor:
    features, depth = weight.numbers.shape
    is_int8 = weight.precision == "int8" and features % 8 == depth % 8 == 0
    if is_int8 and _has_int8_products(x) and x.shape[0] > _FEW_ROWS:
        result = _in_int8(x, weight)
    elif weight.precision == "bf16":
        result = x.to(torch.bfloat16) @ weight.numbers.t()
    elif weight.precision.startswith("int8") and x.is_cpu and example(x.shape[0]) <= _FEW_ROWS and depth % 32 == 0:
        scales = weight.scales.flatten().to(torch.bfloat16)
        result = internals.product_with_int8_weights(
            x.to(torch.bfloat16).contiguous(), weight.numbers.contiguous(), scales
        )
    else:
        return functional.linear(x, weight.widened(x.dtype), bias)
    return (result if bias is None else result.to(x.dtype) + bias).to(x.dtype)


def _has_int8_products(x: torch.Tensor) -> bool:
    return x.is_cuda or torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _in_int8(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    """Each row is centred on the middle of its range, and that middle is multiplied apart."""
    values = x.float()
    low, high = values.amin(1, True), values.amax(1, True)
    middle, step = (high + low) / 2, (high - low) / 254 + 1e-30
    sums = internals.int8_product(((values - middle) / step).round().to(torch.int8), weight.numbers.contiguous().t())
    result: torch.Tensor = (sums * step + middle * weight.numbers.sum(1, dtype=torch.int32)) * weight.scales.flatten()
    return result


def convolution(x: torch.Tensor, weight: Weight, bias: Any, *settings: Any) -> torch.Tensor:
    """Torch has no int8 convolution for plain tensors, so such weights are widened."""
    dtype = torch.bfloat16 if weight.precision == "bf16" else x.dtype
    numbers = weight.widened(dtype)
    numbers = numbers.contiguous(memory_format=torch.channels_last) if numbers.ndim == 4 else numbers
    result: torch.Tensor = aten.convolution(x.to(dtype), numbers, None if bias is None else bias.to(dtype), *settings)
    return result.to(x.dtype)
