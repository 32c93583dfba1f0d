"""Convolutions that are grouped, dilated, transposed or chained, and their gradients, through the lowering."""

import random
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch
from programs import Lowered, assert_near, in_any_layout
from torch.nn import functional

aten = torch.ops.aten


class Case(NamedTuple):
    x: tuple
    weight: tuple
    stride: tuple = (1, 1)
    padding: tuple = (0, 0)
    dilation: tuple = (1, 1)
    transposed: bool = False
    added_padding: tuple = (0, 0)
    groups: int = 1

    @property
    def settings(self):
        rank = len(self.x) - 2
        return [list(one[:rank]) if isinstance(one, tuple) else one for one in self[2:]]

    def operands(self):
        features = self.weight[1] if self.transposed else self.weight[0]
        return [torch.randn(self.x), torch.randn(self.weight), torch.randn(features)]

    def __call__(self, x, weight, bias):
        return aten.convolution(x, weight, bias, *self.settings)


def check(program, given, tolerance=1e-5):
    rng = random.Random(0)
    for operands in (given, [in_any_layout(one, rng) for one in given]):
        for actual, expected in zip(*program.both(*operands), strict=True):
            assert_near(actual, expected, tolerance)


PLAIN = {
    "pointwise": Case((3, 37, 9, 8), (45, 37, 1, 1)),
    "window": Case((2, 20, 11, 9), (70, 20, 3, 3), padding=(1, 1)),
    "deep": Case((3, 130, 9, 9), (33, 130, 3, 3), padding=(1, 0)),
    "stem": Case((2, 3, 30, 25), (40, 3, 7, 7), (3, 2), (3, 3)),
    "skipping": Case((3, 33, 16, 15), (40, 33, 1, 1), (2, 2)),
    "strided": Case((2, 35, 20, 17), (18, 35, 3, 2), (2, 2), (1, 0)),
    "dilated": Case((2, 18, 13, 15), (40, 18, 3, 3), padding=(2, 4), dilation=(2, 3)),
    "dilated with strides": Case((3, 5, 21, 19), (9, 5, 2, 3), (2, 2), (1, 1), (3, 2)),
    "wide padding": Case((2, 6, 9, 9), (8, 6, 2, 2), padding=(3, 2)),
    "line": Case((3, 34, 100), (35, 34, 5), (2,), (1,), (2,)),
}
GROUPED = {
    f"{groups} groups of {channels} to {features}": Case(
        (2, groups * channels, 7, 9), (groups * features, channels, 3, 2), (1, 2), (1, 2), (2, 1), groups=groups
    )
    for groups, channels, features in [(9, 4, 4), (5, 8, 8), (3, 24, 24), (11, 1, 2), (21, 1, 1), (2, 3, 35), (3, 9, 8)]
} | {"grouped line": Case((2, 32, 30), (32, 16, 7), padding=(3,), groups=2)}
TRANSPOSED = {
    "doubling": Case((2, 40, 7, 6), (40, 19, 4, 4), (2, 2), (1, 1), transposed=True),
    "with gaps": Case((2, 5, 4, 6), (5, 3, 2, 3), (3, 2), (0, 1), (1, 2), True, (2, 1)),
    "transposed line": Case((2, 33, 20), (33, 17, 16), (8,), (4,), transposed=True),
}
CASES = PLAIN | GROUPED | TRANSPOSED


@cache
def forward(name, is_frozen):
    given = CASES[name].operands()
    return Lowered(CASES[name], *given, frozen=[1, 2] if is_frozen else ()), given


@pytest.mark.parametrize("is_frozen", [False, True], ids=["live", "frozen"])
def test_forward(variant, is_frozen):
    for name in CASES:
        check(*forward(name, is_frozen))


def test_a_group_keeps_what_is_not_finite_to_itself(variant):
    for name in GROUPED:
        program, (x, *others) = forward(name, True)
        x = x.clone()
        x[0, 0, 3], x[1, -1, 2] = torch.inf, torch.nan
        check(program, [x, *others])


@cache
def backward(name):
    case = CASES[name]
    x, weight, bias = case.operands()

    def gradients(tangent, x, weight):
        return aten.convolution_backward(tangent, x, weight, [len(bias)], *case.settings, [True] * 3)

    given = [torch.randn_like(case(x, weight, bias)), x, weight]
    return Lowered(gradients, *given, left_to_torch=["aten.flip.default"] * is_turned(case) + sums_for(case)), given


def is_turned(case):
    return case in (PLAIN["window"], PLAIN["deep"], PLAIN["dilated"])


def sums_for(case):
    return ["aten.sum.dim_IntList"] * (case.weight[0] < 16 or len(case.x) == 3)


def test_gradients(variant, threads):
    for name in PLAIN:
        check(*backward(name))


@cache
def chain(stride, precision):
    def block(x, expansion, depthwise, projection):
        wide = functional.relu6(functional.conv2d(x, expansion))
        wide = functional.silu(functional.conv2d(wide, depthwise, None, stride, 2, groups=len(depthwise)))
        result = functional.conv2d(wide, projection)
        return result + x if stride == 1 else result

    weights = [torch.randn(shape) / 4 for shape in [(96, 8, 1, 1), (96, 1, 5, 5), (8, 96, 1, 1)]]
    program = Lowered(
        lambda first, x, *rest: block(x, first, *rest),
        *[weights[0], torch.randn(1, 8, 9, 9), *weights[1:]],
        frozen=[0, 2, 3],
        precision=precision,
    )
    assert program.steps == ["chain"]
    return program, weights


@pytest.mark.parametrize(("stride", "precision"), [(1, None), (2, None), (1, "int8")])
def test_a_chain_in_bands_or_whole(variant, threads, stride, precision):
    program, (first, *rest) = chain(stride, precision)
    for shape in [(1, 8, 1, 2), (2, 8, 9, 9), (2, 8, 101, 60), (37, 8, 11, 12)]:
        (actual,), (expected,) = program.both(first, torch.randn(shape), *rest)
        assert_near(actual, expected, 3e-2 if precision else 1e-5)


def test_a_layer_that_others_read_is_no_link():
    convolve = partial(functional.conv2d, padding=1, groups=16)
    given = [torch.randn(shape) for shape in [(1, 4, 6, 6), (16, 4, 1, 1), (16, 1, 3, 3)]]
    program = Lowered(lambda x, one, other: convolve(y := functional.conv2d(x, one), other) + y, *given, frozen=[1, 2])
    assert program.steps == ["layer", "layer"]
    program.check(*given)


@pytest.mark.parametrize("has_shift", [False, True], ids=["scaled", "shifted"])
def test_a_convolution_takes_in_a_factor_for_each_feature(has_shift):
    def function(x, weight, bias, factors, shifts):
        scaled = PLAIN["window"](x, weight, None if has_shift else bias) * factors.view(1, -1, 1, 1)
        return (scaled + shifts[:, None, None] if has_shift else scaled).relu()

    given = [*PLAIN["window"].operands(), torch.randn(70), torch.randn(70)]
    program = Lowered(function, *given, frozen=range(1, 5))
    assert program.steps[-1] == "layer" and "fused" not in program.steps
    check(program, given)


def test_a_factor_that_is_not_frozen_stays_apart():
    def function(x, weight, gate):
        pooled = functional.conv2d(x[..., :1, :1], weight)
        return (functional.conv2d(x, weight) * gate).tanh(), pooled * pooled

    given = [torch.randn(1, 4, 5, 5), torch.randn(6, 4, 1, 1), torch.full((1, 6, 1, 1), torch.inf)]
    Lowered(function, *given).check(*given)


def test_an_empty_batch():
    program, (x, *others) = forward("doubling", True)
    program.check(x[:0], *others)
    program, (tangent, x, weight) = backward("strided")
    program.check(tangent[:0], x[:0], weight)


def test_a_factor_for_each_column_stays_apart():
    given = [torch.randn(shape) for shape in [(1, 4, 5, 5), (5, 4, 1, 1), (5,)]]
    program = Lowered(lambda x, weight, factors: functional.conv2d(x, weight) * factors, *given, frozen=[1, 2])
    assert program.steps == ["layer", "fused"]
    program.check(*given)


@cache
def residual_blocks():
    def function(x, *weights):
        wide = functional.conv2d(x, weights[0]).relu()
        narrow = functional.conv2d(functional.conv2d(wide, weights[1]).relu(), weights[2], padding=1)
        return functional.conv2d(functional.conv2d(narrow, weights[3]) + wide, weights[4], stride=2)

    shapes = [(256, 5, 1, 1), (20, 256, 1, 1), (20, 20, 3, 3), (256, 20, 1, 1), (70, 256, 1, 1)]
    weights = [torch.randn(shape) / shape[1] ** 0.5 for shape in shapes]
    program = Lowered(function, torch.randn(1, 5, 12, 12), *weights, frozen=range(1, 6), precision="int8", layers=5)
    assert program.program.text.count("uint8") == 2
    return program, weights


def test_int8_layers_pass_bytes(variant, threads):
    program, weights = residual_blocks()
    for shape in [(1, 5, 1, 1), (1, 5, 3, 2), (3, 5, 13, 11)]:
        x = torch.randn(shape) * 100.0 ** torch.arange(shape[0])[:, None, None, None]
        x[2:, 0, 0, 0] = torch.inf
        (actual,), (expected,) = program.both(x, *weights)
        for image in range(min(len(x), 2)):
            assert_near(actual[image], expected[image], 6e-2)
        assert not actual[2:, :, 0, 0].isfinite().any()
