"""Whether two results agree within rounding."""

import torch


def close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """`tolerance` is a share of the largest value."""
    if (actual.shape, actual.dtype, actual.device) != (expected.shape, expected.dtype, expected.device):
        return False
    if torch.equal(actual, expected):
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    # Infinities and mask values such as finfo.min say nothing about the scale of the rest.
    magnitude = expected.abs().nan_to_num(0.0, 0.0, 0.0)
    scale = float(magnitude.masked_fill(magnitude > torch.finfo(expected.dtype).max / 4, 0).max())
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
