"""The interpreter of fused steps, and the formulas that it is given, against torch's own kernels."""

import itertools
import random
from functools import cache

import pytest
import torch
from programs import DTYPES, FLOATS, INTEGERS, NARROW_FLOATS, Lowered, assert_near, drawn, in_any_layout
from torch.nn import functional

aten = torch.ops.aten
NUMBERS = (*FLOATS, *INTEGERS)
TOLERANCES = {torch.float32: 4e-6, torch.bfloat16: 1.6e-2, torch.float16: 2e-3}


def special_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return torch.tensor([0, 1, 2, 3, 100, -1, -7, limits.min, limits.min + 1, limits.max - 1, limits.max]).to(dtype)
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny / 4, limits.tiny, 1e-4, 0.1, 0.5, 1, 2.5, 3, 6, 17, 80, 200, limits.max])
    return torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])]).to(dtype)


def all_pairs(one, other):
    """Whole vectors of them, since torch's scalar code for the rest treats some special values otherwise."""
    pairs = torch.cartesian_prod(*(torch.arange(len(special_values(dtype))) for dtype in (one, other)))
    pairs = pairs.repeat(64, 1)[: len(pairs) + -len(pairs) % 64]
    return special_values(one)[pairs[:, 0]], special_values(other)[pairs[:, 1]]


def assert_same_bits(actual, expected, name=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}")
    assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0)), name


# Each takes two tensors, and must give torch's very bits for these dtypes.
EXACT = {
    "add": (lambda x, y: (x + y, x + 3, x - y, 3 - x), NUMBERS),
    "add with a factor": (lambda x, y: (x.add(y, alpha=2), x.sub(y, alpha=2)), INTEGERS),
    "multiply": (lambda x, y: (x * y, x * 3, x * True), DTYPES),
    "divide": (lambda x, y: (x / y, x / 4, x.reciprocal()), DTYPES),
    "negate": (lambda x, y: -x, NUMBERS),
    "abs": (lambda x, y: (x.abs(), x**1, x**2), FLOATS),
    "compare": (lambda x, y: (x < y, x <= y, x == y, x != y, x > y, x >= y, x.isnan()), DTYPES),
    "compare with a number": (lambda x, y: (x < 1, x >= 0.1, x == 3, x != 0, x > -torch.inf), DTYPES),
    "where": (lambda x, y: (torch.where(x < y, x, y), x.masked_fill(x > y, 1)), DTYPES),
    "logic": (lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()), DTYPES),
    "bits": (lambda x, y: (x & y, x | y, x ^ y), (*INTEGERS, torch.bool)),
    "bits with a number": (lambda x, y: (x & 5, x | 5, x ^ 5), INTEGERS),
    "invert": (lambda x, y: ~x, [torch.bool]),
    "clamp": (lambda x, y: (x.relu(), x.clamp(1, 3), x.clamp(3, 1), x.clamp_min(1), x.clamp_max(2.5)), NUMBERS),
    "threshold": (lambda x, y: (functional.relu6(x), aten.threshold_backward(x, y, 0.5)), FLOATS),
    "to floats": (lambda x, y: [x.to(dtype, copy=True) for dtype in (*FLOATS, torch.bool)], DTYPES),
    "to integers": (lambda x, y: [x.to(dtype, copy=True) for dtype in INTEGERS], (*INTEGERS, torch.bool)),
    "wrap round": (lambda x, y: ((x * y + x) > y, (x + y).float()), INTEGERS),
    "round between": (lambda x, y: (x * y + x) / y - x, FLOATS),
}
# For floats. Torch's own kernels disagree on the sign of a zero from the first few.
ROUNDED = {
    "extremes": lambda x, y: (x.maximum(y), x.minimum(y), x.clamp(min=y), x.clamp(max=y)),
    "roots": lambda x, y: (x.sqrt(), x.rsqrt(), x.float() ** 0.5, x.float() ** -0.5),
    "powers": lambda x, y: (x**3, x**-1),
    "exponentials": lambda x, y: (x.exp(), x.log(), x.tanh(), x.sigmoid(), functional.silu(x)),
    "softplus": lambda x, y: (functional.softplus(x), functional.softplus(x, 0.5, 1000), functional.elu(x, 0.5)),
    "lines": lambda x, y: (functional.hardsigmoid(x), functional.leaky_relu(x, 0.25), torch.selu(x)),
    "gradients of lines": lambda x, y: (
        aten.leaky_relu_backward(x, y, 0.25, False),
        aten.hardtanh_backward(x, y, 0, 6),
    ),
}
# Those whose order of operations decides what overflows, so they get no special values.
ORDINARY = {
    "gelu": lambda x, y: (functional.gelu(x), functional.gelu(x, approximate="tanh"), functional.hardswish(x)),
    "gelu's gradient": lambda x, y: (aten.gelu_backward(x, y), aten.gelu_backward(x, y, approximate="tanh")),
    "gradients": lambda x, y: (aten.silu_backward(x, y), aten.tanh_backward(x, y), aten.sigmoid_backward(x, y)),
    "more gradients": lambda x, y: (aten.softplus_backward(x, y, 2, 5), aten.native_dropout_backward(x, y > 0, 1.25)),
    "factors": lambda x, y: (x.add(y, alpha=0.3), torch.rsub(x, y, alpha=2), x.addcmul(x, y, value=0.3), x * 0.3),
    "inverse square": lambda x, y: (x.abs() + 1) ** -2,
}
ROWS = {
    "sums": lambda x, y: (x.sum(-1), x.mean(-1, True), x.amax(-1), torch.linalg.vector_norm(x, dim=-1)),
    "softmax": lambda x, y: (x.softmax(-1), x.log_softmax(-1), aten._safe_softmax(x, -1)),
    "softmax's gradients": lambda x, y: (
        aten._softmax_backward_data(x, y.sigmoid(), -1, x.dtype),
        aten._log_softmax_backward_data(x, -y.abs(), -1, x.dtype),
    ),
    "layer norm": lambda x, y: aten.native_layer_norm(x, x.shape[-1:], y[0, 0], y[-1, -1], 1e-5),
    "bare layer norm": lambda x, y: functional.layer_norm(x, x.shape[-1:]),
    "rms norm": lambda x, y: x * (x.float().pow(2).mean(-1, True) + 1e-6).rsqrt().to(x.dtype) * y,
    "one for each row": lambda x, y: (x.amax(-1, True) * y[..., :1] + 1, x - x.mean(-1, True)),
}


@cache
def lowered(function, *dtypes, shape=(2, 3, 16)):
    """A program serves every variant and every size."""
    program = Lowered(function, *(drawn(shape, dtype) for dtype in dtypes))
    assert "fused" in program.steps
    return program


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_operators_give_torchs_bits_on_special_values(variant, dtype):
    for name, (function, dtypes) in EXACT.items():
        if dtype in dtypes:
            for pair in zip(*lowered(function, dtype, dtype).both(*all_pairs(dtype, dtype)), strict=True):
                assert_same_bits(*pair, name)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_on_special_values(variant, dtype):
    """A result near the smallest normal number may become zero."""
    x, y = all_pairs(dtype, dtype)
    tolerances = {"rtol": TOLERANCES[dtype], "atol": 1e-7 if dtype is torch.float16 else 1e-35}
    for name, function in ROUNDED.items():
        lowered(function, dtype, dtype).check(x, y, **tolerances, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_on_ordinary_values(variant, dtype):
    x, y = drawn([5003], dtype), drawn([5003], dtype)
    for function in (*ROUNDED.values(), *ORDINARY.values()):
        for pair in zip(*lowered(function, dtype, dtype).both(x, y), strict=True):
            assert_near(*pair, TOLERANCES[dtype])


def test_functions_are_accurate_over_their_whole_range(variant):
    x = torch.logspace(-37, 1.9, 20_000)
    x, program = torch.cat([x, -x]), lowered(ROUNDED["exponentials"], torch.float32, torch.float32)
    for one in (program, lowered(ROUNDED["softplus"], torch.float32, torch.float32)):
        exact = [result.float() for result in one.function(x.double(), x.double())]
        torch.testing.assert_close(one.run([x, x], exact), exact, rtol=1e-6, atol=1e-37, equal_nan=True)


def mixed(x, y):
    return x * y, x < y, torch.where(x != 0, x, y), x.maximum(y) * 1.5


@pytest.mark.parametrize("one", DTYPES, ids=str)
def test_two_dtypes_are_promoted_as_in_torch(variant, one):
    for other in DTYPES:
        x, y = drawn([7, 1], one), drawn([45], other)
        torch.testing.assert_close(*lowered(mixed, one, other).both(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_a_tensor_without_dimensions_counts_as_a_number(dtype):
    x, number = drawn([100], dtype), torch.tensor(0.1234567)
    Lowered(lambda x, number: (x + number, x * number, x / number, x < number), x, number).check(x, number)


def test_every_narrow_float_and_every_tie_is_rounded_as_in_torch(variant):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    near_ties = torch.cat([(every << 16) + low for low in (0x7FFF, 0x8000, 0x8001, 0x1000, 0x3000)]).view(torch.float32)
    for x in (near_ties, *(every.short().view(dtype) for dtype in NARROW_FLOATS)):
        for pair in zip(*lowered(EXACT["to floats"][0], x.dtype, x.dtype).both(x, x), strict=True):
            assert_same_bits(*pair)


def of_three(x, y, z):
    product = x * y
    return torch.where(product > z, product, z), (product * z).float()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_broadcasting_strides_and_remainders(variant, threads, dtype):
    rng, program = random.Random(str(dtype)), lowered(of_three, dtype, dtype, dtype)
    lengths = [*range(1, 36), 127, 128, 129, 511, 512, 513, 1025]
    shapes = [[rng.choice([1, 2, 3, 5]) for _ in range(rng.randrange(4))] + [length] for length in lengths]
    for shape in [*shapes, [], [3, 0, 5], [0], [30_011], [3, 701, 13], [61, 530], [9001, 3]]:
        smaller = [size if rng.random() < 0.6 else 1 for size in shape[rng.randrange(len(shape) + 1) :]]
        operands = [drawn(one, dtype) for one in (*rng.sample([shape, smaller], 2), rng.choice([shape, smaller]))]
        actual, expected = program.both(*(in_any_layout(one, rng) for one in operands))
        assert all(map(torch.equal, actual, expected)), shape


def row_program(name, dtype):
    return lowered(ROWS[name], dtype, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rows_of_every_length(variant, threads, dtype):
    rng = random.Random(str(dtype))
    shapes = [(2, 3, length) for length in (*range(2, 36), 1023, 1024, 1041)] + [(3, 50, 131), (1, 2, 20_011)]
    for shape, name in zip(shapes * 2, itertools.cycle(ROWS), strict=False):
        x, y = (in_any_layout(drawn(shape, dtype), rng) for _ in range(2))
        if not x.stride(-1):  # a row of equal numbers has a test of its own
            x = drawn(shape, dtype)
        for pair in zip(*row_program(name, dtype).both(x, y), strict=True):
            assert_near(*pair, 2e-5 if dtype is torch.float32 else 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("length", [16, 21, 100])
def test_special_values_stay_in_their_rows(variant, length):
    x, y = drawn([1, 8, length], torch.float32), drawn([1, 8, length], torch.float32)
    x[0, 0, -1], x[0, 1, 0], x[0, 2, 3], x[0, 3], x[0, 4, 1:] = torch.nan, torch.inf, -torch.inf, -torch.inf, -torch.inf
    for name in ("sums", "softmax", "bare layer norm", "rms norm"):
        row_program(name, torch.float32).check(x, y)


def test_layer_norm_of_equal_numbers_is_zero_and_survives_an_offset(variant):
    program = row_program("bare layer norm", torch.float32)
    x = torch.tensor([0.1, 1e6 / 3, -7e18])[None, :, None].repeat(1, 1, 77)
    assert not program.both(x, x)[0][0].any()
    x = torch.randn(1, 3, 777) + 1e3
    assert_near(program.both(x, x)[0][0], program.function(x.double(), None), 1e-4)


LINKS = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, lambda x, y: x.where(x > y, y), lambda x, y: x.tanh()),
    *(lambda x, y: x * 0.3, lambda x, y: x.mean(-1, True), lambda x, y: (x + y).softmax(-1), lambda x, y: x.clone()),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_of_any_length(seed):
    """Groups join, are closed by a reader of another shape, and outgrow one step."""

    def function(*given):
        rng, values = random.Random(seed), list(given)
        for _ in range(10 * (seed + 1)):
            x, y = rng.choice(values[-4:]), rng.choice(values)
            link = rng.choice(LINKS if x.shape[-1] > 1 else LINKS[:7])
            values.append(link(x, y).clamp(-4, 4))
        return rng.sample(values[len(given) :], seed // 2 + 4)

    given = [torch.randn(shape) for shape in [(3, 4, 19), (4, 19), (3, 4, 1), (19,), (3, 1, 19)] * 4]
    Lowered(function, *given).check(*given, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "dtype", "operator"),
    [
        (lambda x: x + 300, torch.uint8, "add.Tensor"),
        (lambda x: x == -1, torch.uint8, "eq.Scalar"),
        (lambda x: x * 1e10, torch.float16, "mul.Tensor"),
        (lambda x: x.abs() ** 0.5, torch.float16, "pow.Tensor_Scalar"),
        (lambda x: x.int(), torch.float32, "_to_copy.default"),
        (lambda x: x + 0.1, torch.float64, "add.Tensor"),
    ],
)
def test_what_a_step_would_compute_otherwise_is_left_to_torch(function, dtype, operator):
    x = drawn([50], dtype)
    Lowered(function, x, left_to_torch=[f"aten.{operator}"]).check(x, rtol=0, atol=0)
