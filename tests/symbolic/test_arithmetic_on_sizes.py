"""Python's arithmetic and type checks on sizes that vary."""

import math
import numbers

import pytest
import torch
from helpers import Forward, check, counts, wrap
from torch import nn

from torch_modcache.backends import find_backend


def matches_int(self, x):
    match x.shape[0]:
        case int():
            return x.clamp(max=20)
    return x


# Each has the same result either way at the sizes that are traced.
SIZED = {
    "isinstance": (lambda m, x: x.clamp(max=20) if isinstance(x.shape[0], int) else x + 0, True),
    "abstract class": (lambda m, x: x.clamp(max=20) if isinstance(len(x), numbers.Integral) else x + 0, True),
    "float": (lambda m, x: x.clamp(max=20) if isinstance(len(x) / 2, float) else x + 0, True),
    "type": (lambda m, x: x.clamp(max=20) if type(x.shape[0]) is int else x + 0, False),
    "match": (matches_int, False),
    "int of floats": (lambda m, x: x[: int(len(x) * 0.7 + len(x) * 0.1)] + 1, False),
    "sum of floats": (lambda m, x: x[: math.floor(len(x) * 0.7 + len(x) * 0.1)] + 1, True),
    "product of floats": (lambda m, x: x[: math.floor(len(x) * 0.1 * 3 * 3)] + 1, True),
    "difference of floats": (lambda m, x: x[: math.floor(len(x) - len(x) * 0.9 + 2)] + 1, True),
    "ratio": (lambda m, x: x[: math.ceil(len(x) / 3)] + 1, True),
    "halves to even": (lambda m, x: x[: round(len(x) / 2)] + 1, True),
}


@pytest.mark.parametrize("name", SIZED)
def test_python_on_dynamic_sizes(name):
    forward, stays_dynamic = SIZED[name]
    fast = wrap(model := Forward(forward), strict=True)
    for length in (7, 9, *(range(10, 200, 5) if stays_dynamic else [10, 30])):
        check(fast, model, torch.arange(length, dtype=torch.float32))
    assert (counts(fast)[0] == 2) == stays_dynamic


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_upsampling_by_a_fraction(mode):
    fast = wrap(model := nn.Upsample(scale_factor=1.1, mode=mode), strict=True)
    for side in (20, 30, 4, 11):
        check(fast, model, torch.randn(1, 2, side, side))
    assert counts(fast)[0] == 2


@pytest.mark.parametrize("backend", ["native", "torchscript", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_twelve_dynamic_lengths(backend):
    if obstacle := find_backend(backend).unavailable("cpu"):
        pytest.skip(obstacle)
    fast = wrap(model := Forward(lambda m, xs: torch.cat(xs).sin()), backend=backend, strict=True)
    for start, step in [(50, 3), (60, 7), (90, 10)]:
        check(fast, model, [torch.randn(start + number * step) for number in range(12)])
    assert counts(fast)[0] == 2
