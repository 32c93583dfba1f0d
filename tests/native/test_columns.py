"""Sums, means and norms over other dimensions than the last."""

import random
from functools import cache, partial

import pytest
import torch
from programs import Lowered, assert_near, in_any_layout

from torch_modcache import internals

aten = torch.ops.aten
SHAPES = [(2, 16, 1, 3), (3, 37, 9, 7), (2, 20, 23, 31), (2, 1030, 3, 3)]


def check(program, *given, tolerance=2e-6):
    for actual, expected in zip(*program.both(*given), strict=True):
        assert_near(actual, expected, tolerance)


@cache
def reduction(function, dims, keeps):
    program = Lowered(partial(function, dim=dims, keepdim=keeps), torch.randn(2, 16, 4, 16))
    assert "sums" in program.steps
    return program


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1), (-2, -1), (0, 2, 3)], ids=str)
def test_sums_and_means(variant, threads, dims):
    rng = random.Random(0)
    for number, shape in enumerate(SHAPES):
        x = torch.randn(shape) + 1
        x[0, 0, 0, 0], x[-1, -1, -1, -1] = torch.inf, torch.nan
        check(reduction([torch.sum, torch.mean][number % 2], dims, number < 2), in_any_layout(x, rng))


def test_nothing_to_sum():
    for function, shape in [(torch.sum, (2, 0, 3, 16)), (torch.mean, (2, 0, 3, 16)), (torch.sum, (0, 2, 3, 16))]:
        reduction(function, (1,), False).check(torch.randn(shape))


def test_a_long_sum_stays_accurate(variant):
    x = torch.full((70_001, 1, 1, 16), 0.1)
    assert_near(reduction(torch.sum, (0,), False).both(x)[0][0], x.double().sum(0), 1e-6)


def batch_norm(x, *parameters):
    return internals.batch_norm_functional(x, *parameters, True, 0.1, 1e-5)


def batch_norm_gradients(tangent, x, gain, mean, inverse_deviation):
    return aten.native_batch_norm_backward(
        tangent, x, gain, None, None, mean, inverse_deviation, True, 1e-5, [True] * 3
    )


@cache
def batch_norms(rank):
    x, by_channel = torch.randn(SHAPES[1][:rank]), [torch.rand(37) for _ in range(4)]
    return Lowered(batch_norm, x, *by_channel), Lowered(batch_norm_gradients, x.clone(), x, *by_channel[:3])


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_batch_norm_in_training(variant, threads, rank):
    forward, backward = batch_norms(rank)
    for shape in SHAPES[1:]:
        x, parameters = torch.randn(shape[0] + 6, *shape[1:rank]) + 2, [torch.rand(shape[1]) for _ in range(4)]
        check(forward, x, *parameters, tolerance=1e-5)
        check(backward, torch.randn_like(x), x, parameters[0], *batch_norm(x, *parameters)[1:3], tolerance=1e-5)


def test_a_variance_survives_a_large_mean_and_an_outlier(variant):
    x = torch.randn(4, 37, 30, 30) + 3000
    x[0, 0, 0, 0] = 1e6
    (_, mean, inverse_deviation, *_), _ = batch_norms(4)[0].both(x, *(torch.ones(37) for _ in range(4)))
    torch.testing.assert_close(mean, x.double().mean([0, 2, 3]).float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(
        inverse_deviation, 1 / x.double().std([0, 2, 3], correction=0).float(), rtol=1e-4, atol=0
    )


@cache
def group_norm(groups):
    def function(x, gain, shift):
        return aten.native_group_norm(x.contiguous(), gain, shift, len(x), 24, x[0, 0].numel(), groups, 1e-5)

    return Lowered(function, torch.randn(2, 24, 3, 3), torch.randn(24), torch.randn(24))


@pytest.mark.parametrize("groups", [1, 8, 24])
def test_group_norm(variant, threads, groups):
    for batch, side in [(1, 2), (3, 40)]:
        x = torch.randn(batch, 24, side, side + 1) + torch.randn(24, 1, 1)
        check(group_norm(groups), x, torch.randn(24), torch.randn(24), tolerance=1e-5)


def test_equal_numbers_are_normalized_to_zero(variant):
    (y, *_), _ = group_norm(8).both(torch.full((2, 24, 19, 23), 100.1), torch.randn(24), torch.zeros(24))
    assert not y.any()
