"""Cases that Inductor gets wrong when left alone. Several share a library, since each takes seconds."""

import copy

import pytest
import torch
from helpers import Forward, compiled_call, reasons, wrap
from torch import nn

import torch_modcache as modcache

pytestmark = pytest.mark.native


def native(model):
    return wrap(model, backend="auto", strict=True)


def backends(fast):
    return {subgraph.backend for subgraph in modcache.report(fast).subgraphs}


def test_known_operators_are_right_in_the_first_build():
    def forward(self, x, tiny):
        return self.weight + torch.zeros(4, 8), self.weight * 1, (x.t() + 1).argmax(), tiny.expm1().log()

    fast = native(model := Forward(forward, weight=nn.Parameter(torch.randn(4, 8))))
    inputs, weight = (torch.randn(9, 20), torch.full((20,), 1e-9)), model.weight.clone()
    modcache.warmup(fast, *inputs)
    results = compiled_call(fast, *inputs)
    torch.testing.assert_close(results, model(*inputs))
    results[0].add_(1), results[1].add_(1)
    assert torch.equal(model.weight, weight) and backends(fast) == {"inductor"} and not reasons(fast, "rebuilt")


def test_attention_that_a_fused_pattern_mistakes_is_rebuilt():
    def forward(self, q, k, v):
        return (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 4).softmax(-1) @ v.transpose(1, 2)

    fast, inputs = native(model := Forward(forward)), [torch.randn(1, 8, 8, 16) for _ in range(3)]
    modcache.warmup(fast, *inputs)
    torch.testing.assert_close(compiled_call(fast, *inputs), model(*inputs))
    assert backends(fast) == {"inductor"}


@torch.enable_grad()
def test_gradient_of_a_pooling_window_that_leaves_the_image():
    fast = native(nn.AvgPool2d(2, ceil_mode=True))
    for _ in range(2):
        fast(x := torch.ones(1, 1, 3, 3, requires_grad=True)).sum().backward()
    assert x.grad.flatten().tolist() == [0.25, 0.25, 0.5, 0.25, 0.25, 0.5, 0.5, 0.5, 1]
    assert modcache.report(fast).compiled_calls == 1 and backends(fast) == {"inductor"} and not reasons(fast, "rebuilt")


def test_upsampling_by_a_fraction():
    fast = native(model := nn.Upsample(scale_factor=1.1))
    for side in (20, 30):
        fast(torch.randn(1, 2, side, side))
    for side in (4, 11):
        assert torch.equal(compiled_call(fast, x := torch.randn(1, 2, side, side)), model(x))
    assert backends(fast) == {"inductor"} and not reasons(fast, "rebuilt")


def test_operators_that_are_made_of_inexact_ones_need_no_rebuild():
    def forward(self, x):
        resized = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
        return nn.functional.elu(x), nn.functional.celu(x, 2), nn.functional.selu(x), resized

    modcache.warmup(fast := native(model := Forward(forward)), x := torch.randn(1, 2, 5, 5) * 1e-9)
    torch.testing.assert_close(compiled_call(fast, x), model(x), rtol=1e-5, atol=0)
    assert backends(fast) == {"inductor"} and not reasons(fast, "rebuilt")


def test_the_most_cautious_build_mends_an_operator_that_no_table_lists(monkeypatch):
    from torch_modcache.backends.inductor import torch_kernels
    from torch_modcache.compiler import process

    monkeypatch.setattr(process, "can_isolate", lambda backend: False)
    monkeypatch.setattr(torch_kernels, "_TESTS", {})
    model = nn.Sequential(
        nn.Linear(8, 8, bias=False), nn.GELU(), Forward(lambda m, x: x.expm1() * (1 + x.round(decimals=1)))
    )
    modcache.warmup(fast := native(model), torch.randn(4, 8))
    tiny = torch.randn(4, 8) * 1e-9
    torch.testing.assert_close(compiled_call(fast, tiny), model(tiny), rtol=1e-4, atol=1e-15)
    assert backends(fast) == {"inductor"} and "tiny values" in reasons(fast, "rebuilt")[0]


def test_frozen_weights_follow_a_fused_optimizer():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    modcache.warmup(fast := wrap(model, backend="inductor", freeze=True, strict=True), x := torch.randn(4, 64))
    before = copy.deepcopy(model)
    model[0].weight.grad = torch.zeros(64, 64).index_fill(0, torch.arange(8, 56), 1)  # both ends stay as they are
    torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0, fused=True).step()
    torch.testing.assert_close(compiled_call(fast, x), model(x))
    assert not torch.allclose(model(x), before(x))


def test_values_far_from_those_of_the_warm_up():
    def forward(self, x, mask, image):
        spreads = x.var(), x.std(1), torch.var_mean(x, 0)
        return *spreads, self.count(mask), self.learned(mask), self.learned(image), x.bfloat16().std(1)

    count, learned = (nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(2))
    nn.init.ones_(count.weight)
    fast = modcache.wrap(model := Forward(forward, count=count, learned=learned))
    x, mask = torch.randn(8, 1000), torch.ones(1, 32, 48, 48).contiguous(memory_format=torch.channels_last)
    modcache.warmup(fast, x, mask, image := torch.randn_like(mask))
    mask[..., 9:14, 21:27], image[..., 30, 30] = 0, 1e6
    for extreme in (x + 1e6, x * 1e18, x * 1e-25):
        actual, expected = compiled_call(fast, extreme, mask, image), model(extreme, mask, image)
        wide = extreme.double()
        exact = [wide.var().float(), wide.std(1), [part.float() for part in torch.var_mean(wide, 0)]]
        torch.testing.assert_close(actual[:3], exact, rtol=1e-5, atol=1e-44, check_dtype=False)
        torch.testing.assert_close(actual[6], expected[6], rtol=1e-2, atol=0)
    assert torch.equal(actual[3], expected[3]) and torch.equal(actual[4] == 0, expected[4] == 0)
    actual[5][..., 29:32, 29:32] = expected[5][..., 29:32, 29:32] = 0  # these do see the large value
    torch.testing.assert_close(actual[5], expected[5], rtol=1e-3, atol=1e-4)
    assert backends(fast) == {"inductor"} and not reasons(fast, "rebuilt")
