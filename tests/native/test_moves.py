"""Views, copies and constants, and the memory that results have."""

import itertools
import random
from functools import cache

import pytest
import torch
from programs import DTYPES, Lowered, drawn, in_any_layout
from torch.nn import functional

from torch_modcache.native.library import NativeError

# Each takes three dimensions of any size.
MOVES = {
    "views": lambda x: (x.permute(2, 0, -2), x.transpose(-1, 0), x[0].t(), x[:, None], x.unsqueeze(-1).squeeze(-1)),
    "slices": lambda x: (x[1:], x[:, -2:], x[..., 1:-1:2], x[:, 5:2], x[..., -100:100:3], x[:, -1], x[0, 0, 0]),
    "reshapes": lambda x: (x.clone(memory_format=torch.contiguous_format).view(-1), x[:, :1].expand(2, -1, 3, -1)),
    "joins": lambda x: (torch.cat([x, x[:1]]), torch.cat([x[..., :0], x, x], -1), torch.stack([x, x], -2)),
    "splits": lambda x: (*x[..., :2].split(1, -1), *x[:2].unbind(), *x[:, :2].split([0, 2], 1)),
}
WITH_NUMBERS = {
    "pads": lambda x: (functional.pad(x, (1, 2), value=1), functional.pad(x, (-1, 3, 2, -1, 0, 1))),
    "fills": lambda x: (torch.ones_like(x), x.new_zeros(2, 0), torch.full_like(x, 1), torch.ops.aten.copy(x, x[0])),
}


@cache
def lowered(function, dtype):
    return Lowered(function, drawn([2, 3, 4], dtype))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.float64], ids=str)
def test_moves_in_any_layout(variant, threads, dtype):
    rng = random.Random(str(dtype))
    functions = [*MOVES.values(), *(() if dtype is torch.float64 else WITH_NUMBERS.values())]
    for function, shape in itertools.product(functions, [(2, 2, 2), (3, 17, 9), (5, 67, 131)]):
        actual, expected = lowered(function, dtype).both(in_any_layout(drawn(shape, dtype), rng))
        assert [one.dtype for one in actual] == [one.dtype for one in expected]
        assert all(map(torch.equal, actual, expected))


def test_transposing_at_every_remainder(variant):
    program = lowered(MOVES["views"], torch.float32)
    for rows, columns in [*((n, 70 - n) for n in range(1, 70)), (129, 200)]:
        assert all(map(torch.equal, *program.both(torch.randn(2, rows, columns))))


@pytest.mark.parametrize("seed", range(8))
def test_reshaping_any_layout(seed):
    rng, factors = random.Random(seed), [2, 2, 3, 1, 5, 1]

    def grouped():
        cuts = [0, *sorted(rng.sample(range(1, 6), rng.randrange(1, 5))), 6]
        return [torch.tensor(factors[start:stop]).prod().item() for start, stop in itertools.pairwise(cuts)]

    old, shapes = grouped(), [grouped() for _ in range(6)]
    program = Lowered(lambda x: [x.reshape(shape) for shape in shapes], torch.randn(old))
    for _ in range(30):
        assert all(map(torch.equal, *program.both(in_any_layout(torch.randn(old), rng))))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embedding(threads, dtype):
    rng, program = random.Random(0), Lowered(functional.embedding, torch.tensor([0]), drawn([2, 2], dtype))
    for shape, width, kind in [((), 5, torch.int64), ((3, 0), 5, torch.int64), ((7, 90), 67, torch.int32)]:
        given = torch.randint(0, 11, shape, dtype=kind), drawn([11, width], dtype)
        program.check(*(in_any_layout(one, rng) for one in given), rtol=0, atol=0)


@pytest.mark.parametrize("index", [-1, 11])
def test_an_index_out_of_range_is_refused(index):
    table = torch.randn(11, 3)
    program = Lowered(functional.embedding, torch.tensor([0]), table)
    with pytest.raises(NativeError, match="out of range"):
        program.run([torch.tensor([index]), table], [torch.empty(1, 3)])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32], ids=str)
def test_ranges(dtype):
    bounds = [(0, 5, 1), (3, 3, 1), (-4, 37, 2), (1, 8, 7), (1, 9, 7)]
    Lowered(lambda: [torch.arange(*one, dtype=dtype) for one in bounds]).check(rtol=0, atol=0)


def test_no_result_shares_memory_with_an_input_or_another_result():
    def function(x):
        y = x + 1
        return x.clone(), y, y.clone(), torch.cat([y]), torch.ops.aten.copy(x, y), y.clone()[None]

    x = torch.randn(3, 4)
    results = Lowered(function, x).check(x)
    assert len({one.untyped_storage().data_ptr() for one in (x, *results)}) == 7
