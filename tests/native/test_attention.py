"""Attention against plain torch, at every remainder."""

from functools import cache

import pytest
import torch
from programs import FLOATS, Lowered, assert_near, drawn, run_step
from torch.nn import functional

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3}


def attention(query, keys, values, mask, is_causal=False, may_round=False, dtype=torch.float32):
    """The keys and the values each come as one tensor, or as a cache and its new rows."""
    operands = [query, keys[0], values[0], *([keys[1], values[1]] if keys[1:] else [None, None]), mask]
    settings = [0.3, int(is_causal), int(may_round), str(dtype).removeprefix("torch.")]
    return run_step("attention", operands, settings, (*query.shape[:3], values[0].shape[3]))


def attended(query, key, value, mask, is_causal=False):
    wide = (one.float() for one in (query, key, value))
    return functional.scaled_dot_product_attention(*wide, mask, is_causal=is_causal, scale=0.3, enable_gqa=True)


def check_attention(variant, number, queries, keys, depth):
    dtype, heads = torch.bfloat16 if number % 5 == 0 else torch.float32, 4 if number % 2 else 2
    query = torch.randn(2, queries, 4, depth).transpose(1, 2).to(dtype)
    key, value = (torch.randn(2, heads, keys, depth).to(dtype) for _ in range(2))
    mask = [None, torch.randn(2, 1, queries, keys), torch.randn(1, keys), None][number % 4]
    if number % 4 == 1:
        mask[0, 0, 0], mask[1, 0, :, 1:2] = -torch.inf, -torch.inf
    is_causal = number % 4 == 3
    expected = attended(query, key, value, mask, is_causal)
    exactly = TOLERANCES[dtype if queries <= 4 else torch.float32]  # decoding gives the dtype of its cache
    for may_round in (False, True):
        actual = attention(query, [key], [value], mask, is_causal, may_round)
        assert_near(actual, expected, 3e-2 if may_round and variant.has_bf16 else exactly)


def test_attention(variant):
    shapes = [(n, n + 1, 16) for n in range(1, 20)] + [(13, n, 8) for n in range(1, 70)]
    for number, shape in enumerate([*shapes, *((7, 9, n) for n in range(1, 70))]):
        check_attention(variant, number, *shape)


def test_attention_on_threads(variant, threads):
    for number, shape in enumerate([(33, 65, 64), (130, 130, 128), (200, 150, 32), (70, 70, 40)]):
        check_attention(variant, number, *shape)


@pytest.mark.parametrize("may_round", [False, True])
def test_nan_stays_in_its_query_or_head(variant, may_round):
    query, key, value = (torch.randn(2, 2, 37, 24) for _ in range(3))
    query[0, 0, 5, 3], key[0, 1, 36, 23], value[1, 0, 0, 0] = torch.nan, torch.nan, torch.nan
    actual = attention(query, [key], [value], None, may_round=may_round)
    assert_near(actual, (query @ key.mT * 0.3).softmax(-1) @ value, 3e-2)


def check_decoding(dtype, number, keys, depth, width, group, queries):
    query = torch.randn(2, 2 * group, queries, depth).to(dtype)
    key, value = (torch.randn(keys, 2, 2, size).to(dtype).permute(1, 2, 0, 3) for size in (depth, width))
    mask = None if number % 3 else torch.randn(2, 1, queries, keys).where(torch.rand(keys) < 0.7, -torch.inf)
    if number % 6 == 0:
        mask[0, 0, 0, :128] = -torch.inf
    if number % 7 == 0:
        (key, value)[number % 2][1, 1, -1, 0] = torch.nan
    parts = [list(one.split([keys - 1, 1], 2)) if number % 2 else [one] for one in (key, value)]
    assert_near(attention(query, *parts, mask, dtype=dtype), attended(query, key, value, mask), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_decoding(variant, dtype):
    cases = [(keys, 16, 24, 3, 1) for keys in (*range(1, 36), 127, 128, 129, 700)]
    cases += [(40, depth, 71 - depth, 2, 1) for depth in range(1, 71)]
    cases += [(150, 64, 64, group, queries) for group in range(1, 10) for queries in (1, 3)]
    for number, case in enumerate(cases):
        check_decoding(dtype, number, *case)


def test_decoding_on_threads(variant, threads):
    for number, keys in enumerate((100, 300, 701)):
        check_decoding(torch.float32, number, keys, 64, 40, 3, 2)


def with_a_cache(query, key, value, new_key, new_value, mask):
    """As transformers has it, with two queries' heads for each head of keys."""

    def repeated(old, new):
        whole = torch.cat([old, new], -2)
        return whole[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 4, -1, 16)

    return functional.scaled_dot_product_attention(query, repeated(key, new_key), repeated(value, new_value), mask)


def operands_with_a_cache(dtype, old, new):
    shapes = [(2, 4, new, 16), *[(2, 2, old, 16)] * 2, *[(2, 2, new, 16)] * 2, (2, 1, new, old + new)]
    return [drawn(shape, dtype) / 3 for shape in shapes]


@cache
def lowered_with_a_cache(dtype):
    return Lowered(with_a_cache, *operands_with_a_cache(dtype, 5, 1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_cache_is_neither_joined_nor_repeated(variant, dtype):
    program = lowered_with_a_cache(dtype)
    assert program.steps == ["attention"]
    for old, new in [(5, 1), (0, 3), (140, 4), (9, 20)]:
        (actual,), (expected,) = program.both(*operands_with_a_cache(dtype, old, new))
        assert actual.dtype is dtype
        assert_near(actual, expected, 4 * TOLERANCES[dtype])
