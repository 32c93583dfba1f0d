"""Large float32 products, whose factors lie in any way. With a tile unit they are made of bfloat16 parts."""

import itertools

import pytest
import torch
from programs import Lowered, assert_near, run_step

from torch_modcache.native.library import NativeError

LARGE = 512  # rows, from which a tile unit is used


def product(left, right, bias=None):
    return run_step("product", [left, right, bias], [], (*left.shape[:-1], right.shape[-1]))


def in_both_layouts(matrix):
    return matrix, matrix.mT.contiguous().mT


def check(shape, batch=()):
    rows, depth, columns = shape
    left, right = torch.randn(*batch, rows, depth), torch.randn(*batch, depth, columns)
    bias = None if batch or rows % 2 else torch.randn(columns)
    expected = left.double() @ right.double() + (0 if bias is None else bias)
    for pair in itertools.product(in_both_layouts(left), in_both_layouts(right)):
        assert_near(product(*pair, bias), expected, 2e-6)


def test_every_remainder(variant):
    for size in (*range(1, 70, 3), 32, 48, 64, 65, 129):
        for shape in [(size, 35, 41), (128 + size, 19, 65), (131, size, 66), (140, 20, size)]:
            check(shape)


def test_blocks_on_threads(variant, threads):
    for shape in [(LARGE + 17, 401, 257), (LARGE + 2, 270, 433), (130, 2100, 70), (130, 20, 1100)]:
        check(shape)
    check((49, 33, 70), batch=[5])


def test_it_is_as_accurate_as_float32(variant):
    left, right = torch.rand(LARGE, 384) + 1, torch.rand(384, 256) + 1  # with one sign, a bias would show
    errors = product(left, right) / (left.double() @ right.double()) - 1
    assert errors.abs().max() < 2e-6 and errors.mean().abs() < 1e-7


def test_choosing_and_counting_are_exact(variant):
    numbers = torch.randn(LARGE, LARGE) * 10.0 ** torch.randint(-36, 20, (LARGE, LARGE))
    numbers[0, :4] = torch.tensor([1e-38, 3e-41, 1e-45, 1e-30])
    order = torch.randperm(LARGE)
    assert torch.equal(product(numbers, torch.eye(LARGE)[:, order]), numbers[:, order])
    assert torch.equal(product(torch.eye(LARGE)[order], numbers), numbers[order])
    counts, factors = torch.randint(600, (LARGE, 256)).float(), torch.randint(-600, 600, (256, 256)).float()
    assert torch.equal(product(counts, factors).double(), counts.double() @ factors.double())


@pytest.mark.parametrize(("one", "other"), [(1e-34, 1e30), (1e-15, 1e-16), (1e33, 1e-20), (1e17, 1e17)])
def test_the_whole_range_of_float32(variant, one, other):
    left, right = torch.randn(LARGE, 256) * one, torch.randn(256, 256) * other
    assert_near(product(left, right), left.double() @ right.double(), 2e-6)


@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan, torch.finfo(torch.float32).min])
def test_a_special_value_stays_in_its_row_or_column(variant, special):
    left, right = torch.rand(LARGE, 400), torch.rand(400, 257)
    left[-1, -1] = right[3, -1] = special
    torch.testing.assert_close(product(left, right), left @ right, equal_nan=True)


def test_batched_products_are_lowered(variant):
    given = [torch.randn(3, 9, 5), torch.randn(3, 5, 20)]
    program = Lowered(torch.bmm, *given)
    for batch, rows, depth, columns in [(3, 9, 5, 20), (2, 1, 7, 3), (0, 9, 5, 20), (2, 9, 0, 20)]:
        program.check(torch.randn(batch, rows, depth), torch.randn(depth, columns).expand(batch, -1, -1))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 1e-2)], ids=str)
def test_each_expert_takes_its_own_rows(variant, dtype, tolerance):
    def experts(x, weights, offsets):
        return torch.nn.functional.grouped_mm(x, weights.mT, offs=offsets)

    x, weights = torch.randn(200, 48).to(dtype), torch.randn(5, 40, 48).to(dtype)
    program = Lowered(experts, x, weights, offsets := torch.tensor([1, 1, 30, 190, 200], dtype=torch.int32))
    assert_near(*(results[0] for results in program.both(x, weights, offsets)), tolerance)
    with pytest.raises(NativeError, match="offsets"):
        program.run([x, weights, offsets + 1], [x[:, :40]])
