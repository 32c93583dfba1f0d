"""Which sizes one plan serves."""

import math

import pytest
import torch
from helpers import (
    Forward,
    check,
    forget_process_state,
    mlp,
    reasons,
    stack,
    wrap,
)
from torch import nn

import torch_modcache as modcache

SIZES = [1, 2, 7, 0, *range(3, 33)]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (stack, lambda n: (n, 8)),
        (stack, lambda n: (2, n, 8)),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True)).eval(), lambda n: (n, 3, 6, 6)),
    ],
)
def test_one_varying_dimension_needs_at_most_three_plans(make, shape):
    fast = wrap(model := make())
    for size in SIZES:
        check(fast, model, torch.randn(shape(size)))
    assert modcache.report(fast).traces <= 3
    assert any("input sizes" in reason for reason in reasons(fast, "miss"))


def test_slices_of_a_longer_tensor_share_a_plan():
    fast = wrap(model := mlp())
    whole = torch.randn(2, 40, 8)
    for length in range(2, 30):
        check(fast, model, whole[:, :length])
    assert modcache.report(fast).traces == 2


def test_sizes_that_agreed_may_part():
    fast = wrap(model := Forward(lambda self, a, b: a.sum() + b.mean()))
    for a, b in [(2, 2), (3, 3), (4, 4), (4, 5), (6, 3), (7, 7)]:
        check(fast, model, torch.randn(a), torch.randn(b))
    assert modcache.report(fast).traces == 3


def test_new_process_meets_a_new_size_without_tracing():
    model = stack()
    for size, traces in [(2, 1), (3, 1), (19, 0)]:
        forget_process_state()
        check(fast := wrap(model), model, torch.randn(size, 8))
        assert modcache.report(fast).traces == traces


def test_branch_on_a_shape():
    model = Forward(lambda self, x: (x * 2 if len(x.shape) and x.shape[0] > 4 else x - 1, x.shape[0] // 2, x.shape))
    fast = wrap(model)
    for size in (2, 3, 4, 5, 9, 3, 12):
        check(fast, model, torch.randn(size, 2))
    assert modcache.report(fast).traces == 3


def test_change_in_a_branch_that_only_other_sizes_take():
    model = Forward(lambda self, x: x * self.long if x.shape[0] > 4 else x + 1, long=2)
    for model.long in (2, 3):
        forget_process_state()
        fast = wrap(model)
        for size in (2, 3, 8):
            check(fast, model, torch.randn(size))


def test_size_turned_into_text_stays_fixed():
    fast = wrap(model := Forward(lambda self, x: x * self.gains.get(f"{x.shape[0]}", 1), gains={"5": 2}))
    for size in (2, 3, 5):
        check(fast, model, torch.ones(size))


def test_len_and_sqrt_leave_a_size_dynamic():
    fast = wrap(model := Forward(lambda self, x: x.view(len(x), -1) / math.sqrt(x.shape[0])))
    for size in range(2, 9):
        check(fast, model, torch.ones(size, 2, 2))
    assert modcache.report(fast).traces == 2 and "len" not in globals()
