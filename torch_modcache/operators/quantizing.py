"""How each precision stores a weight, in torch's own operators, so that Python and C++ can both run them."""

from typing import Any, NamedTuple

import torch

INT4_GROUP = 32  # inputs that share a scale
_SMALLEST_SCALE = 1e-30


class Weight(NamedTuple):
    """The first dimension of both tensors is the layer's features.

    float32 and bf16 have no scales. int8 and "int8 weights" have a float32 scale for each feature. int4 has two signed
    numbers in each byte, the first in the low bits, and a bfloat16 scale for each group.
    """

    precision: str
    numbers: torch.Tensor
    scales: Any = None

    @classmethod
    def of(cls, weight: torch.Tensor, precision: str) -> "Weight":
        if precision == "bf16":
            return cls(precision, weight.to(torch.bfloat16))
        weight = weight.float()
        if precision == "int4":
            return cls(precision, *_as_int4(weight))
        others = list(range(1, weight.ndim))
        largest = torch.maximum(weight.amax(others, True), -weight.amin(others, True))
        scales = (largest / 127).clamp_min(_SMALLEST_SCALE)
        return cls(precision, (weight / scales).round().to(torch.int8), scales)

    def widened(self, dtype: torch.dtype) -> torch.Tensor:
        numbers = self.numbers
        if self.precision == "int4":
            pairs = torch.stack([(numbers << 4) >> 4, numbers >> 4], 2)
            groups = pairs.view(len(numbers), -1, INT4_GROUP).float()
            return (groups * self.scales[:, :, None]).flatten(1).to(dtype)
        return numbers.to(dtype) if self.scales is None else (numbers.float() * self.scales).to(dtype)


def _as_int4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The value of largest size becomes -8, whatever its sign, so that all 16 numbers are of use."""
    groups = weight.unflatten(1, (-1, INT4_GROUP))
    low, high = groups.amin(2), groups.amax(2)
    scales = (torch.where(high > -low, high, low) / -8).to(torch.bfloat16)
    divisors = scales.float().masked_fill(scales == 0, 1)[:, :, None]
    numbers = (groups / divisors).round().to(torch.int8).clamp_max(7).flatten(1).contiguous()
    pairs = numbers.view(torch.int16)
    return ((pairs & 0x0F) | ((pairs >> 4) & 0xF0)).to(torch.int8), scales.contiguous()


def rounded_in_groups(x: torch.Tensor) -> torch.Tensor:
    """What a linear layer with int4 or int8 weights makes of its input, if that divides into groups."""
    groups = x.float().unflatten(-1, (-1, INT4_GROUP))
    steps = groups.abs().amax(-1, True) / 127 + _SMALLEST_SCALE
    return ((groups / steps).round() * steps).flatten(-2).to(x.dtype)


def rounded_as_bytes(x: torch.Tensor, dims: list[int], largest_byte: int) -> torch.Tensor:
    """What an int8 layer makes of its input. The values along `dims` share a range."""
    values = x.float()
    low, high = values.amin(dims, True).clamp_max(0), values.amax(dims, True).clamp_min(0)
    step = (high - low) / (largest_byte - 1) + _SMALLEST_SCALE
    return ((values / step).round() * step).to(x.dtype)
