"""Attention as training has it: with statistics, and with a backward pass."""

from functools import cache

import pytest
import torch
from helpers import Forward, check, wrap
from programs import Lowered, assert_near

from torch_modcache import internals


def operands(queries, keys, depth, key_heads, has_mask):
    tangent, query = (torch.randn(2, queries, 4, depth).transpose(1, 2) for _ in range(2))
    key, value = (torch.randn(2, key_heads, keys, depth) for _ in range(2))
    mask = torch.randn(2, 1, queries, keys).masked_fill(torch.rand(queries, keys) < 0.3, -torch.inf)
    mask[0, :, -1] = -torch.inf
    return [tangent, query, key, value, mask][: 4 + has_mask]


@cache
def both_passes(is_causal, has_mask):
    def function(tangent, query, key, value, mask=None):
        results = internals.cpu_attention(query, key, value, 0.0, is_causal, attn_mask=mask)
        given = tangent, query, key, value, *results
        return *results, *internals.cpu_attention_gradients(*given, 0.0, is_causal, attn_mask=mask)

    program = Lowered(function, *operands(9, 17, 8, 4, has_mask))
    assert program.steps == ["attention", "attention_gradients"]
    return program


@pytest.mark.parametrize(("is_causal", "has_mask"), [(False, False), (True, False), (False, True)])
def test_both_passes(variant, threads, is_causal, has_mask):
    for shape in [(2, 3, 5, 4), (7, 70, 32, 2), (130, 129, 72, 1), (200, 17, 16, 4)]:
        for actual, expected in zip(*both_passes(is_causal, has_mask).both(*operands(*shape, has_mask)), strict=True):
            assert_near(actual, expected, 1e-5)


@torch.enable_grad()
@pytest.mark.parametrize("length", [5, 16, 37, 130])
def test_a_model_keeps_its_first_programs(length):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(*self.linear(x).chunk(3, -1), is_causal=length > 16)

    model = Forward(forward, linear=torch.nn.Linear(8, 24))
    check(wrap(model), model, torch.randn(2, 3, length, 8))
