"""Inputs far from those that code was built and checked on, and a judge of its results on them.

The package's own comparison forgives what rounding could move, which at a large offset is nearly everything. Here
float64 decides instead: wherever eager's float32 result is accurate, the compiled one must be too.
"""

import torch

ACCURATE, WRONG = 1e-5, 3e-4  # as shares of the norm


def _with_zeros(tensor):
    if tensor.ndim:
        tensor[..., : tensor.shape[-1] // 2 + 1] = 0


def _with_an_outlier(tensor):
    if tensor.numel():
        tensor[(0,) * tensor.ndim] = 1e6


# Each changes a float tensor in place.
EXTREMES = {
    "times 100": lambda tensor: tensor.mul_(100),
    "times 1e18": lambda tensor: tensor.mul_(1e18),
    "times 1e-25": lambda tensor: tensor.mul_(1e-25),
    "plus 1e6": lambda tensor: tensor.add_(1e6),
    "a region of zeros": _with_zeros,
    "one value of 1e6": _with_an_outlier,
}


def changed(case, change):
    def copy_of(tensor):
        is_dense = tensor.layout is torch.strided and 0 not in tensor.stride()
        if not (is_dense and tensor.is_floating_point()):
            return tensor
        copied = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor.detach())
        change(copied)
        return copied.requires_grad_(tensor.requires_grad)

    return case._replace(tensors=list(map(copy_of, case.tensors)))


def in_float64(case):
    def widened(tensor):
        if tensor.dtype is not torch.float32:
            return tensor
        return tensor.detach().double().requires_grad_(tensor.requires_grad)

    return case._replace(sample=case.sample.double(), tensors=list(map(widened, case.tensors)))


def is_less_accurate(compiled, eager, exact):
    """For one result of each of the three runs."""
    if eager is None or not eager.is_floating_point() or eager.layout is not torch.strided:
        return False
    compiled, eager, exact = (tensor.detach().double() for tensor in (compiled, eager, exact))
    if eager.shape != exact.shape or not exact.isfinite().all():
        return False
    size = exact.norm() + torch.finfo(torch.float32).tiny
    return (eager - exact).norm() <= ACCURATE * size and not (compiled - exact).norm() <= WRONG * size
