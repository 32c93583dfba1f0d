"""Products, convolutions and pooling against plain torch, at every remainder."""

import itertools
import random
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch
from programs import FLOATS, Lowered, assert_near, batch_norm, drawn, in_any_layout, run_step
from torch.nn import functional

from torch_modcache.native.lowering.layers import _packed
from torch_modcache.native.packing import WINOGRAD_PANELS
from torch_modcache.operators.quantizing import Weight, rounded_as_bytes, rounded_in_groups

PRECISIONS = ("float32", "bf16", "int8", "int8 weights", "int4")
OF_CONVOLUTIONS = PRECISIONS[:-1]
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "gelu": functional.gelu,
    "gelu_by_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "hardswish": functional.hardswish,
}
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3}


class Settings(NamedTuple):
    stride: tuple = (1, 1)
    padding: tuple = (0, 0, 0, 0)  # top, bottom, left, right
    activation: str = "none"
    dtype: str = "float32"


PLAIN = Settings()


def stored(weight, precision):
    return Weight(precision, weight) if precision == "float32" else Weight.of(weight, precision)


def linear(x, weight, bias=None, activation="none"):
    packed, features = (
        _packed(weight._replace(numbers=weight.numbers[:, :, None, None]), bias, None),
        len(weight.numbers),
    )
    settings = [features, 1, 1, 1, 1, 0, 0, 0, 0, activation, "float32"]
    return run_step(f"layer {weight.precision.replace(' ', '_')}", [x, *packed, None], settings, (len(x), features))


def convolution(x, weight, bias=None, settings=PLAIN, residual=None, kind=None):
    features, _, *window = weight.numbers.shape
    if kind == "depthwise":
        packed = weight.numbers[:, 0].permute(1, 2, 0).contiguous(), None, bias
    else:
        packed = _packed(weight, bias, None)
        packed = packed._replace(extra=WINOGRAD_PANELS(packed.weights)) if kind == "winograd" else packed
    sides = [
        (x.shape[2 + dim] + sum(settings.padding[2 * dim : 2 * dim + 2]) - window[dim]) // settings.stride[dim] + 1
        for dim in range(2)
    ]
    words = [features, *window, *settings.stride, *settings.padding, settings.activation, settings.dtype]
    step = f"layer {kind or weight.precision.replace(' ', '_')}"
    return run_step(step, [x, *packed, residual], words, (len(x), features, *sides))


def convolved(x, weight, bias, settings, groups=1):
    """Before the residual and the activation."""
    top, bottom, left, right = settings.padding
    padded = functional.pad(x.float(), (left, right, top, bottom))
    return functional.conv2d(padded, weight, bias, settings.stride, groups=groups)


def tolerance_for(variant, precision):
    rounds_to_bf16 = variant.has_bf16 and precision not in ("float32", "int8")
    return 2e-2 if rounds_to_bf16 else 1e-2 if precision == "int8" else 2e-5  # a tie of int8 may go either way


@cache
def live_linear(dtype, has_bias):
    program = Lowered(functional.linear, *(drawn(shape, dtype) for shape in [(2, 3), (4, 3), (4,)][: 2 + has_bias]))
    assert "product" in program.steps
    return program


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_live_linear(variant, dtype):
    shapes = [(rows, 37, 53) for rows in range(1, 70)] + [(rows, depth, 7) for rows in (2, 9) for depth in range(1, 70)]
    shapes += [(rows, 64, n) for rows in (3, 130) for n in (*range(1, 50), 301)] + [(131, 33, 40)]
    for rows, depth, features in shapes:
        given = [
            torch.randn(size).to(dtype) for size in [(rows, depth), (features, depth), (features,)][: 2 + rows % 2]
        ]
        expected = functional.linear(*(one.float() for one in given))
        assert_near(live_linear(dtype, rows % 2).run(given, [expected])[0], expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_live_linear_in_any_layout(variant, threads, dtype):
    rng = random.Random(0)
    for rows, depth, features in [(1, 300, 301), (5, 6, 7), (150, 34, 70), (150, 34, 70), (200, 65, 129)]:
        given = [in_any_layout(drawn(size, dtype), rng) for size in [(rows, depth), (features, depth), (features,)]]
        expected = functional.linear(*(one.float() for one in given))
        assert_near(live_linear(dtype, True).run(given, [expected])[0], expected, 2 * TOLERANCES[dtype])
    for rows, depth, features in [(0, 3, 4), (2, 0, 4), (2, 3, 0)]:
        live_linear(dtype, True).check(
            *(drawn(size, dtype) for size in [(rows, depth), (features, depth), (features,)])
        )


def has_ties(x, rounded, largest_byte):
    """For each row, whether a value lies halfway between two bytes. In bfloat16, several can."""
    steps = (x.amax(1, True).clamp_min(0) - x.amin(1, True).clamp_max(0)) / (largest_byte - 1)
    return ((x - rounded).abs() > 0.4999 * steps).any(1)


def check_packed_linear(variant, precision, rows, depth, features):
    x, weight, bias = torch.randn(rows, depth), stored(torch.randn(features, depth), precision), torch.randn(features)
    x = x.bfloat16() if (rows + depth) % 3 == 0 else x
    seen = rounded_as_bytes(x.float(), [1], variant.largest_byte) if precision == "int8" else x.float()
    if precision in ("int4", "int8 weights") and depth % 32 == 0:
        x = seen = rounded_in_groups(x.float()) if x.dtype is torch.float32 else (x * 30).round().clamp(-127, 127)
        x[:, ::32] = x[:, ::32] if x.dtype is torch.float32 else 127  # whole numbers, which have no ties
    actual, expected = linear(x, weight, bias), functional.linear(seen.float(), weight.widened(torch.float32), bias)
    if precision == "int8":
        assert_near(actual, expected, 0.1)
        actual = actual.where(~has_ties(x.float(), seen, variant.largest_byte)[:, None], expected)
    assert_near(actual, expected, tolerance_for(variant, precision))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_packed_linear(variant, precision):
    shapes = [(rows, 96, 70) for rows in (*range(1, 14), 15, 16, 17, 31, 32, 33, 97, 200, 1700)]
    shapes += [(n, depth, 9) for n in (2, 8) for depth in ((32, 64, 160) if precision == "int4" else range(1, 70))]
    for shape in shapes + [(rows, 32, n) for rows in (1, 7) for n in range(1, 130)]:
        check_packed_linear(variant, precision, *shape)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_packed_linear_on_threads(variant, threads, precision):
    for shape in [
        (1, 320, 451),
        (5, 1056, 70),
        (47, 160, 200),
        (333, 96, 130),
        (70, 96 if precision == "int4" else 131, 9),
    ]:
        check_packed_linear(variant, precision, *shape)


def varied_settings():
    strides, paddings = [(1, 1), (2, 2), (1, 3)], [(0, 0, 0, 0), (1, 1, 1, 1), (0, 1, 3, 2)]
    activations = itertools.cycle(ACTIVATIONS)
    return (Settings(stride, padding, next(activations)) for stride in strides for padding in paddings)


def check_convolution(variant, precision, shape, features, window, settings):
    channels = shape[1]
    x, bias = torch.randn(shape) + 1, torch.randn(features)
    weight = stored(torch.randn(features, channels, *window) / channels, precision)
    if precision == "int8 weights" and channels % 32 == 0:  # a pointwise layer then rounds as a linear one does
        x = rounded_in_groups(x.movedim(1, -1)).movedim(-1, 1)
    shared = [1] if window == (1, 1) and not any(settings.padding) else [1, 2, 3]
    seen = rounded_as_bytes(x, shared, variant.largest_byte) if precision == "int8" else x
    sums = convolved(seen, weight.widened(torch.float32), bias, settings)
    residual = torch.randn_like(sums).to(torch.bfloat16 if channels > 3 else torch.float32)
    actual = convolution(x, weight, bias, settings, residual)
    assert_near(actual, ACTIVATIONS[settings.activation](sums + residual), tolerance_for(variant, precision))
    in_bf16 = convolution(x, weight, bias, settings._replace(dtype="bfloat16"), residual)
    assert torch.allclose(in_bf16, actual.bfloat16(), rtol=0, atol=torch.finfo(torch.bfloat16).tiny)


@pytest.mark.parametrize("precision", OF_CONVOLUTIONS)
def test_convolution(variant, precision):
    for settings, window, channels in itertools.product(varied_settings(), [(1, 1), (3, 3), (2, 5)], (1, 3, 18, 40)):
        check_convolution(variant, precision, (2, channels, 9, 13), 21, window, settings)


@pytest.mark.parametrize("precision", OF_CONVOLUTIONS)
def test_convolution_on_threads(variant, threads, precision):
    for settings, window in zip(list(varied_settings())[::2], itertools.cycle([(1, 1), (3, 3)]), strict=False):
        check_convolution(variant, precision, (3, 64, 15, 17), 70, window, settings)


@pytest.mark.parametrize("precision", OF_CONVOLUTIONS)
def test_nan_stays_in_its_image(variant, precision):
    x = torch.randn(2, 3, 5, 5)
    x[1, 0, 0, 0] = torch.nan
    result = convolution(x, stored(torch.randn(4, 3, 3, 3), precision))
    assert result[0].isfinite().all() and result[1, :, 0, 0].isnan().all()


@pytest.mark.parametrize("precision", ["int8", "int8 weights", "int4"])
def test_integer_products_do_not_saturate(variant, precision):
    weight = torch.tensor([[1.0], [-1.0]]).repeat(3, 4096)
    if precision == "int4":
        weight[:, ::32] *= -8 / 7  # which makes the others 7, the largest number once it has its offset
    weight, x = Weight.of(weight, precision), torch.tensor([[1.0], [-1.0]]).repeat(4, 4096)
    assert_near(linear(x, weight), x @ weight.widened(torch.float32).T, 1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nan_stays_in_its_row(variant, precision):
    for rows, depth in [(2, 64), (9, 64), (40, 96 if precision == "int4" else 50)]:
        x, weight = torch.randn(rows, depth), stored(torch.randn(9, depth), precision)
        x[0], x[1, 40], x[1, 0] = 0, torch.nan, torch.nan if rows > 9 else 1
        for activation in (*ACTIVATIONS, "rough_gelu"):
            result = linear(x, weight, None, activation)
            assert result[1].isnan().all() and not result[0].any() and result[2:].isfinite().all()


@pytest.mark.parametrize("precision", ["int4", "int8 weights"])
def test_an_outlier_or_a_nan_stays_in_its_group_or_row(variant, precision):
    x, weight = torch.randn(3, 256), torch.randn(20, 256)
    x[0, 0], weight[:, :32], x[1, 40] = 1e4, 0, torch.nan
    weight = stored(weight, precision)
    assert_near(linear(x, weight), functional.linear(x, weight.widened(torch.float32)), 0.02)


def test_activations(variant):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -100, -1e-20, 1e-20, 100, 1e30])])[:, None]
    for activation, function in {**ACTIVATIONS, "rough_gelu": functional.gelu}.items():
        actual = linear(x, Weight("float32", torch.ones(1, 1)), None, activation)
        errors = (actual - function(x.double())).abs() / x.abs().clamp(min=1e-30)
        assert errors.max() < (2e-4 if activation == "rough_gelu" else 5e-7), activation


def check_winograd(side, features, settings):
    x, weight = torch.randn(2, 32, side, side + 5), torch.randn(features, 32, 3, 3) / 17
    if side == 7:
        x[1, 3, 2, 2] = torch.nan
    sums = convolved(x, weight, bias := torch.randn(features), settings)
    residual = torch.randn_like(sums)
    actual = convolution(x, Weight("float32", weight), bias, settings, residual, "winograd")
    assert_near(actual, ACTIVATIONS[settings.activation](sums + residual), 2e-5)


def test_winograd(variant):
    paddings, activations = [(0, 0, 0, 0), (1, 1, 1, 1), (0, 1, 3, 2)], itertools.cycle(ACTIVATIONS)
    for padding, side, features in itertools.product(paddings, (3, 4, 5, 6, 7, 90), (32, 45, 131)):
        check_winograd(side, features, Settings(padding=padding, activation=next(activations)))


def test_winograd_on_threads(variant, threads):
    for side in (5, 30):
        check_winograd(side, 131, Settings(padding=(1, 1, 1, 1)))


@pytest.mark.parametrize("features", [32, 45, 131])
def test_winograd_keeps_rounding_where_it_belongs(variant, features):
    def both(x, weight):
        settings = Settings(padding=(1, 1, 1, 1), activation="relu6")
        actual = convolution(x, Weight("float32", weight), None, settings, kind="winograd")
        return actual, functional.relu6(convolved(x, weight, None, settings))

    x, learned = torch.randn(2, 32, 21, 23), torch.randn(features, 32, 3, 3) / 17
    x[0, :, 5:8, 6:11], x[1, :, 18:, :4], x[1, 7, 10, 10] = 0, 0, 1e6
    actual, expected = both(x, learned)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert not actual[0, :, 6, 7:10].any() and not actual[1, :, 19:, :3].any()
    counting = torch.zeros_like(learned)
    counting[:, 0] = 0.5
    x[:, 0] = torch.rand(2, 21, 23) < 0.2
    assert torch.equal(*both(x, counting))


def check_depthwise(settings, window, channels, side):
    x, weight, bias = torch.randn(2, channels, side + 2, side), torch.randn(channels, 1, *window), torch.randn(channels)
    x = x.bfloat16() if channels == 17 else x
    sums = convolved(x, weight, bias, settings, channels)
    residual = torch.randn_like(sums)
    actual = convolution(x, Weight("float32", weight), bias, settings, residual, "depthwise")
    assert_near(actual, ACTIVATIONS[settings.activation](sums + residual), 1e-5)


def test_depthwise(variant):
    windows, shapes = [(3, 3), (5, 5), (7, 7), (1, 4)], [(16, 7), (17, 15), (31, 8), (48, 30)]
    for settings, window, shape in itertools.product(varied_settings(), windows, shapes):
        check_depthwise(settings, window, *shape)


def test_depthwise_on_threads(variant, threads):
    check_depthwise(Settings(padding=(1, 1, 1, 1)), (3, 3), 50, 23)


@cache
def pooling(dtype, *settings):
    program = Lowered(lambda x: functional.max_pool2d(x, *settings), drawn([1, 8, 9, 9], dtype))
    assert program.steps == ["max_pool"]
    return program


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_max_pool(variant, threads, dtype):
    rng, settings = random.Random(0), itertools.cycle([(2,), (3, 2, 1), ((2, 5), (1, 3), (1, 2))])
    for channels, side in [*((n, 5 + n % 4) for n in range(1, 35, 3)), (37, 40)]:
        x = drawn([2, channels, side, side + 1], dtype)
        x[0, 0, 1, 1], x[1, -1, :3], x[1, 0, -1, -1] = torch.nan, -torch.inf, torch.inf
        pooling(dtype, *next(settings)).check(in_any_layout(x, rng), rtol=0, atol=0)


# The rest go through the lowering, which finds each layer, takes in its neighbours and packs its weights.


class Block(NamedTuple):
    x: tuple
    weight: tuple
    kind: str = ""  # of the step, if that is not the precision
    groups: int = 1


BLOCKS = {
    "pointwise": Block((2, 6, 5, 7), (10, 6, 1, 1)),
    "window": Block((2, 6, 9, 7), (70, 6, 3, 2)),
    "line": Block((2, 6, 19), (10, 6, 3)),
    "winograd": Block((3, 32, 24, 24), (33, 32, 3, 3), "winograd"),
    "depthwise": Block((2, 20, 9, 7), (20, 1, 3, 3), "depthwise", groups=20),
    "depthwise line": Block((2, 20, 9), (20, 1, 4), "depthwise", groups=20),
}


@cache
def lowered_block(name, is_frozen, precision=None):
    block = BLOCKS[name]
    convolve = partial(functional.conv2d if len(block.x) == 4 else functional.conv1d, padding=1, groups=block.groups)

    def function(x, residual, weight, bias, *statistics):
        return (batch_norm(convolve(functional.pad(x, (0, 2)), weight, bias), *statistics) + residual).relu()

    x, weight = torch.randn(block.x), torch.randn(block.weight) / block.weight[1] ** 0.5
    residual = torch.randn_like(convolve(functional.pad(x, (0, 2)), weight))
    given = [x, residual, weight, *(torch.rand(len(weight)) + 0.5 for _ in range(5))]
    frozen = range(2, 8) if is_frozen else ()
    return Lowered(function, *given, frozen=frozen, precision=precision, left_to_torch=()), given


@pytest.mark.parametrize("is_frozen", [False, True], ids=["live", "frozen"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_convolution_takes_in_its_neighbours(variant, name, is_frozen):
    program, given = lowered_block(name, is_frozen)
    assert f"layer {BLOCKS[name].kind or 'float32'} " in program.program.text and program.steps[-1] == "layer"
    assert len(program.steps) == 1 or not is_frozen
    rng = random.Random(0)
    for x in (given[0], in_any_layout(given[0], rng)):
        (actual,), (expected,) = program.both(x, *given[1:])
        assert_near(actual, expected, 2e-5)


@pytest.mark.parametrize("precision", OF_CONVOLUTIONS[1:])
@pytest.mark.parametrize("name", ["pointwise", "window", "line"])
def test_a_lowered_convolution(variant, name, precision):
    program, given = lowered_block(name, True, precision)
    assert program.steps == ["layer"] and f"layer {precision.replace(' ', '_')} " in program.program.text
    (actual,), (expected,) = program.both(*given)
    assert_near(actual, expected, 3e-2)


@cache
def lowered_linear(precision, dtype):
    given = [drawn(shape, dtype) / 8 for shape in [(2, 5, 64), (70, 64), (70,)]]
    return Lowered(
        lambda *three: functional.gelu(functional.linear(*three)), *given, frozen=[1, 2], precision=precision
    ), given


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        (None, torch.float32),
        (None, torch.bfloat16),
        ("bf16", torch.float32),
        *itertools.product(PRECISIONS[2:], FLOATS),
    ],
    ids=str,
)
def test_a_frozen_linear_layer_takes_in_its_activation(variant, precision, dtype):
    program, given = lowered_linear(precision, dtype)
    assert set(program.steps) == {"reshape", "layer"}
    (actual,), (expected,) = program.both(*given)
    assert actual.dtype is dtype
    assert_near(actual, expected, 0.15 if precision == "int4" else 3e-2 if precision else 2 * TOLERANCES[dtype])


def test_frozen_layers_with_one_input_are_one_step(variant):
    given = [torch.randn(shape) for shape in [(5, 9), (7, 9), (70, 9), (1, 9)]]
    program = Lowered(lambda x, *weights: [functional.linear(x, one) for one in weights], *given, frozen=[1, 2, 3])
    assert program.steps.count("layer") == 1
    program.check(*given)
