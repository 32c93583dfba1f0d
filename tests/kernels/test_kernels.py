"""Each kernel on each set of instructions that this machine can run, against plain torch, at every remainder."""

import itertools
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch_modcache.kernels import instructions
from torch_modcache.kernels.calling import call_directly
from torch_modcache.kernels.layers import Layers, Settings
from torch_modcache.kernels.operators import Activation

from torch_modcache.backends import host
from torch_modcache.operators.quantizing import Weight, rounded_as_bytes, rounded_in_groups

pytestmark = pytest.mark.native
SETS = instructions.runnable_with(host.cpu_flags())
ACTIVATIONS = {
    Activation.NONE: lambda x: x,
    Activation.RELU: torch.relu,
    Activation.RELU6: functional.relu6,
    Activation.GELU: functional.gelu,
    Activation.GELU_BY_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.SILU: functional.silu,
    Activation.HARDSWISH: functional.hardswish,
}


def on_sets(*, with_vnni=False, with_bf16=True):
    """Leaves out the sets whose code for a kernel is that of a smaller set."""
    return [one for one in SETS if "VNNI" not in one.name or (with_bf16 if one.has_bf16 else with_vnni)]


def layers_of(chosen):
    return Layers(chosen, partial(call_directly, chosen))


def each(sets):
    return pytest.mark.parametrize("layers", list(map(layers_of, sets)), ids=[one.name for one in sets])


def assert_near(actual, expected, tolerance):
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=tolerance * scale, equal_nan=True)


@each(on_sets())
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3), (torch.float16, 1e-3)], ids=str
)
def test_live_linear(layers, dtype, tolerance):
    shapes = [(rows, 37, 53) for rows in range(1, 70)] + [(rows, depth, 7) for rows in (2, 9) for depth in range(1, 70)]
    for rows, depth, features in shapes + [(rows, 64, n) for rows in (3, 130) for n in (*range(1, 50), 301)]:
        x, weight, bias = (torch.randn(size).to(dtype) for size in [(rows, depth), (features, depth), (features,)])
        bias = bias if rows % 2 else None
        expected = functional.linear(x.float(), weight.float(), bias if bias is None else bias.float())
        assert_near(layers.live_linear(x, weight, bias), expected, tolerance)


PACKED = [
    pytest.param(layers_of(one), precision, id=f"{one.name}, {precision}")
    for precision in ("float32", "bf16", "int8", "int8 weights", "int4")
    for one in on_sets(with_vnni="int" in precision, with_bf16=precision != "float32")
]


def stored(weight, precision):
    return Weight(precision, weight) if precision == "float32" else Weight.of(weight, precision)


def tolerance_for(layers, precision):
    rounds_to_bf16 = layers.instructions.has_bf16 and precision not in ("float32", "int8")
    return 2e-2 if rounds_to_bf16 else 1e-2 if precision == "int8" else 2e-5  # a tie of int8 may go either way


def has_ties(x, rounded):
    """For each row. bfloat16 has so few values that several of a row can lie halfway between two bytes."""
    errors = (x - rounded).abs()
    return (errors > 0.9999 * errors.amax(1, True)).sum(1) > 1


@pytest.mark.parametrize(("layers", "precision"), PACKED)
def test_packed_linear(layers, precision):
    depths = (32, 64, 160) if precision == "int4" else range(1, 70)
    shapes = [(rows, 96, 70) for rows in (*range(1, 14), 97, 200, 1700)] + [
        (n, depth, 9) for n in (2, 8) for depth in depths
    ]
    for rows, depth, features in shapes + [(rows, 32, n) for rows in (1, 7) for n in range(1, 130)]:
        x, weight, bias = (
            torch.randn(rows, depth),
            stored(torch.randn(features, depth), precision),
            torch.randn(features),
        )
        x = x.bfloat16() if (rows + depth) % 3 == 0 else x
        seen = rounded_as_bytes(x.float(), [1], layers.instructions.largest_byte) if precision == "int8" else x.float()
        if precision in ("int4", "int8 weights") and depth % 32 == 0:
            x = seen = rounded_in_groups(x.float()) if x.dtype is torch.float32 else (x * 30).round().clamp(-127, 127)
            x[:, ::32] = x[:, ::32] if x.dtype is torch.float32 else 127  # whole numbers, which have no ties
        expected = functional.linear(seen.float(), weight.widened(torch.float32), bias)
        actual = layers.linear(x, weight, bias, Settings())
        clear = ~has_ties(x.float(), seen) if precision == "int8" else torch.ones(rows, dtype=torch.bool)
        assert_near(actual.where(clear[:, None], expected), expected, tolerance_for(layers, precision))
        assert_near(actual, expected, 0.1)


def convolved(x, weight, bias, settings, residual, groups=1):
    top, bottom, left, right = settings.padding
    result = functional.conv2d(
        functional.pad(x.float(), (left, right, top, bottom)), weight, bias, settings.stride, groups=groups
    )
    return ACTIVATIONS[settings.activation](result if residual is None else result + residual)


def varied_settings():
    strides, paddings = [(1, 1), (2, 2), (1, 3)], [(0, 0, 0, 0), (1, 1, 1, 1), (0, 1, 3, 2)]
    activations = itertools.cycle(ACTIVATIONS)
    return (Settings(stride, padding, next(activations)) for stride in strides for padding in paddings)


@pytest.mark.parametrize(("layers", "precision"), [one for one in PACKED if one.values[1] != "int4"])
def test_convolution(layers, precision):
    for settings, window, channels in itertools.product(varied_settings(), [(1, 1), (3, 3), (2, 5)], (1, 3, 18, 40)):
        x, bias = torch.randn(2, channels, 9, 13) + 1, torch.randn(21)
        weight = stored(torch.randn(21, channels, *window) / channels, precision)
        shared = [1] if window == (1, 1) and not any(settings.padding) else [1, 2, 3]
        seen = rounded_as_bytes(x, shared, layers.instructions.largest_byte) if precision == "int8" else x
        reference = partial(convolved, seen, weight.widened(torch.float32), bias, settings)
        residual = torch.randn_like(reference(None)).to(torch.bfloat16 if channels > 3 else torch.float32)
        actual = layers.convolution(x, weight, bias, settings, residual, fewest_squares=10**9)
        assert_near(actual, reference(residual), tolerance_for(layers, precision))
        in_bf16 = layers.convolution(x, weight, bias, settings._replace(gives_bf16=True), residual, 10**9)
        assert torch.equal(in_bf16, actual.bfloat16())


@pytest.mark.parametrize(("layers", "precision"), [one for one in PACKED if one.values[1] != "int4"])
def test_nan_stays_in_its_image(layers, precision):
    x = torch.randn(2, 3, 5, 5)
    x[1, 0, 0, 0] = torch.nan
    result = layers.convolution(x, stored(torch.randn(4, 3, 3, 3), precision), None, Settings())
    assert result[0].isfinite().all() and result[1, :, 0, 0].isnan().all()


@each(on_sets(with_vnni=True))
@pytest.mark.parametrize("precision", ["int8", "int8 weights", "int4"])
def test_integer_products_do_not_saturate(layers, precision):
    weight = torch.tensor([[1.0], [-1.0]]).repeat(3, 4096)
    if precision == "int4":
        weight[:, ::32] *= -8 / 7  # which makes the others 7, the largest number once it has its offset
    weight, x = Weight.of(weight, precision), torch.tensor([[1.0], [-1.0]]).repeat(4, 4096)
    assert_near(layers.linear(x, weight, None, Settings()), x @ weight.widened(torch.float32).T, 1e-5)


@pytest.mark.parametrize(("layers", "precision"), PACKED)
@pytest.mark.parametrize("rows", [2, 9])
def test_nan_stays_in_its_row(layers, precision, rows):
    x = torch.randn(rows, 64)
    x[0], x[1, 40] = 0, torch.nan
    for activation in Activation:
        result = layers.linear(x, stored(torch.randn(9, 64), precision), None, Settings(activation=activation))
        assert result[1].isnan().all() and not result[0].any() and result[2:].isfinite().all()


@each(on_sets(with_bf16=False))
def test_activations(layers):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -100, -1e-20, 1e-20, 100, 1e30])])[:, None]
    for activation, function in {**ACTIVATIONS, Activation.ROUGH_GELU: functional.gelu}.items():
        actual = layers.linear(x, Weight("float32", torch.ones(1, 1)), None, Settings(activation=activation))
        errors = (actual - function(x.double())).abs() / x.abs().clamp(min=1e-30)
        assert errors.max() < (2e-4 if activation is Activation.ROUGH_GELU else 5e-7), activation


@each(on_sets(with_bf16=False))
def test_winograd(layers):
    paddings, activations = [(0, 0, 0, 0), (1, 1, 1, 1), (0, 1, 3, 2)], itertools.cycle(ACTIVATIONS)
    for padding, side, features in itertools.product(paddings, (3, 4, 5, 6, 7, 90), (32, 45, 131)):
        x, weight, bias = (
            torch.randn(2, 32, side, side + 5),
            torch.randn(features, 32, 3, 3) / 17,
            torch.randn(features),
        )
        settings = Settings(padding=padding, activation=next(activations))
        residual = torch.randn_like(convolved(x, weight, bias, settings, None))
        if side == 7:
            x[1, 3, 2, 2] = torch.nan
        actual = layers.convolution(x, Weight("float32", weight), bias, settings, residual, fewest_squares=0)
        assert_near(actual, convolved(x, weight, bias, settings, residual), 2e-5)


@each(on_sets(with_bf16=False))
@pytest.mark.parametrize("features", [32, 45, 131])
def test_winograd_keeps_rounding_where_it_belongs(layers, features):
    def both(x, weight):
        settings, bias = Settings(padding=(1, 1, 1, 1), activation=Activation.RELU6), torch.zeros(features)
        actual = layers.convolution(x, Weight("float32", weight), bias, settings, fewest_squares=0)
        return actual, convolved(x, weight, bias, settings, None)

    x, learned = torch.randn(2, 32, 21, 23), torch.randn(features, 32, 3, 3) / 17
    x[0, :, 5:8, 6:11], x[1, :, 18:, :4], x[1, 7, 10, 10] = 0, 0, 1e6
    actual, expected = both(x, learned)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert not actual[0, :, 6, 7:10].any() and not actual[1, :, 19:, :3].any()
    counting = torch.zeros_like(learned)
    counting[:, 0] = 0.5
    x[:, 0] = torch.rand(2, 21, 23) < 0.2
    assert torch.equal(*both(x, counting))


@each(on_sets(with_bf16=False))
def test_depthwise(layers):
    windows, shapes = [(3, 3), (5, 5), (7, 7), (1, 4)], [(16, 7), (17, 15), (31, 8), (48, 30)]
    for settings, window, (channels, side) in itertools.product(varied_settings(), windows, shapes):
        x, weight, bias = (
            torch.randn(2, channels, side + 2, side),
            torch.randn(channels, 1, *window),
            torch.randn(channels),
        )
        x = x.bfloat16() if channels == 17 else x
        residual = torch.randn_like(convolved(x, weight, bias, settings, None, channels))
        expected = convolved(x, weight, bias, settings, residual, channels)
        assert_near(layers.depthwise(x, weight, bias, settings, residual), expected, 1e-5)


@each(on_sets())
def test_attention(layers):
    shapes = (
        [(n, n + 1, 16) for n in range(1, 20)] + [(13, n, 8) for n in range(1, 70)] + [(7, 9, n) for n in range(1, 70)]
    )
    for number, (queries, keys, depth) in enumerate([*shapes, (130, 130, 128), (200, 150, 32)]):
        dtype, heads = torch.bfloat16 if number % 5 == 0 else torch.float32, 4 if number % 2 else 2
        query = torch.randn(2, queries, 4, depth).transpose(1, 2).to(dtype)
        key, value = (torch.randn(2, heads, keys, depth).to(dtype) for _ in range(2))
        mask = [None, torch.randn(2, 1, queries, keys), torch.randn(1, keys), None][number % 4]
        if number % 4 == 1:
            mask[0, 0, 0], mask[1, 0, :, 1:2] = -torch.inf, -torch.inf
        is_causal, operands = number % 4 == 3, [query, key, value]
        wide = [operand.float() for operand in operands]
        expected = functional.scaled_dot_product_attention(*wide, mask, is_causal=is_causal, scale=0.3, enable_gqa=True)
        actual = layers.attention(operands, mask, 0.3, is_causal, in_bf16=True, gives_bf16=False)
        assert_near(actual, expected, 3e-2 if layers.instructions.has_bf16 else 1e-5)


@each(on_sets(with_bf16=False))
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3), (torch.float16, 1e-3)], ids=str
)
def test_decoding_attention(layers, dtype, tolerance):
    cases = [(keys, 16, 24, 3, 1) for keys in (*range(1, 36), 127, 128, 129, 700)]
    cases += [(40, depth, 71 - depth, 2, 1) for depth in range(1, 71)]
    cases += [(150, 64, 64, group, queries) for group in range(1, 10) for queries in (1, 3)]
    for number, (keys, depth, width, group, queries) in enumerate(cases):
        query = torch.randn(2, 2 * group, queries, depth).to(dtype)
        key, value = (torch.randn(keys, 2, 2, size).to(dtype).permute(1, 2, 0, 3) for size in (depth, width))
        mask = None if number % 3 else torch.randn(2, 1, queries, keys).where(torch.rand(keys) < 0.7, -torch.inf)
        if number % 6 == 0:
            mask[0, 0, 0, :128] = -torch.inf
        if number % 7 == 0:
            (key, value)[number % 2][1, 1, -1, 0] = torch.nan
        parts = [list(one.split([keys - 1, 1], 2)) if number % 2 else [one] for one in (key, value)]
        wide = (one.float() for one in (query, key, value))
        expected = functional.scaled_dot_product_attention(*wide, mask, scale=0.3, enable_gqa=True)
        assert_near(layers.decoding_attention(query, *parts, mask, 0.3), expected, tolerance)


@pytest.mark.parametrize(("layers", "precision"), [one for one in PACKED if one.values[1] in ("int4", "int8 weights")])
def test_an_outlier_or_a_nan_stays_in_its_group_or_row(layers, precision):
    x, weight = torch.randn(3, 256), torch.randn(20, 256)
    x[0, 0], weight[:, :32], x[1, 40] = 1e4, 0, torch.nan
    weight = stored(weight, precision)
    assert_near(layers.linear(x, weight, None, Settings()), functional.linear(x, weight.widened(torch.float32)), 0.02)
