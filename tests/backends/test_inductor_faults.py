"""Cases that Inductor gets wrong when left alone. Several share a library, since each takes seconds."""

import itertools

import pytest
import torch
from every_size import SIZES, serves_every_size
from helpers import Forward, compiled_call, reasons, wrap
from torch import nn
from torch.nn import functional

import torch_modcache as modcache

pytestmark = pytest.mark.inductor


def on_inductor(model, **options):
    return wrap(model, backend="inductor", strict=True, **options)


def test_known_operators_are_right_in_the_first_build():
    def forward(self, x, tiny):
        folded = self.weight + torch.zeros(4, 8), self.weight * 1
        resized = functional.interpolate(tiny, scale_factor=2, mode="bilinear")
        inexact = tiny.expm1(), functional.elu(tiny), functional.celu(tiny, 2), functional.selu(tiny), resized
        return *folded, (x.t() + 1).argmax(), *inexact

    fast = on_inductor(model := Forward(forward, weight=nn.Parameter(torch.randn(4, 8))))
    inputs, weight = (torch.randn(9, 20), torch.randn(1, 2, 5, 5) * 1e-9), model.weight.clone()
    modcache.warmup(fast, *inputs)
    results = compiled_call(fast, *inputs)
    torch.testing.assert_close(results, model(*inputs), rtol=1e-5, atol=0)
    results[0].add_(1), results[1].add_(1)
    assert torch.equal(model.weight, weight) and not reasons(fast, "rebuilt")


def test_attention_that_a_fused_pattern_mistakes_is_rebuilt():
    def forward(self, q, k, v):
        return (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 4).softmax(-1) @ v.transpose(1, 2)

    fast, inputs = on_inductor(model := Forward(forward)), [torch.randn(1, 8, 8, 16) for _ in range(3)]
    modcache.warmup(fast, *inputs)
    torch.testing.assert_close(compiled_call(fast, *inputs), model(*inputs))


def test_upsampling_by_a_fraction():
    fast = on_inductor(model := nn.Upsample(scale_factor=1.1), dynamic=True)
    fast(torch.randn(1, 2, 20, 30))
    for side in (4, 11):
        assert torch.equal(compiled_call(fast, x := torch.randn(1, 2, side, side + 1)), model(x))
    assert not reasons(fast, "rebuilt")


@pytest.mark.lengthy
def test_pooling_and_resizing_with_their_gradients_at_every_size():
    def forward(self, x):
        x = x * self.gain
        inputs = {1: x.flatten(2), 2: x, 3: x[:, None]}
        kinds = itertools.product(("avg", "max"), inputs)
        pooled = [getattr(functional, f"adaptive_{kind}_pool{rank}d")(inputs[rank], 7) for kind, rank in kinds]
        modes = [(1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear")]
        resized = [functional.interpolate(inputs[rank], scale_factor=2, mode=mode) for rank, mode in modes]
        return pooled, resized

    def images(batch, side):
        return (torch.randn(batch, 2, side + 4, side + 7),)

    model, sizes = Forward(forward, gain=nn.Parameter(torch.randn(2, 1, 1))), [*SIZES, (2, 10)]
    serves_every_size(model, images, True, sizes, backend="inductor", dynamic=True, atol=1e-3, rtol=1e-4)


@torch.enable_grad()
def test_gradient_of_a_pooling_window_that_leaves_the_image():
    fast = on_inductor(nn.AvgPool2d(2, ceil_mode=True))
    for _ in range(2):
        fast(x := torch.ones(1, 1, 3, 3, requires_grad=True)).sum().backward()
    assert x.grad.flatten().tolist() == [0.25, 0.25, 0.5, 0.25, 0.25, 0.5, 0.5, 0.5, 1]
    assert modcache.report(fast).compiled_calls == 1 and not reasons(fast, "rebuilt")


@pytest.mark.lengthy
def test_the_most_cautious_build_mends_an_operator_that_no_table_lists(monkeypatch):
    from torch_modcache.backends.inductor import torch_kernels
    from torch_modcache.compiler import process

    monkeypatch.setattr(process, "can_isolate", lambda backend: False)
    monkeypatch.setattr(torch_kernels, "_TESTS", {})
    model = nn.Sequential(
        nn.Linear(8, 8, bias=False), nn.GELU(), Forward(lambda m, x: x.expm1() * (1 + x.round(decimals=1)))
    )
    modcache.warmup(fast := on_inductor(model), torch.randn(4, 8))
    tiny = torch.randn(4, 8) * 1e-9
    torch.testing.assert_close(compiled_call(fast, tiny), model(tiny), rtol=1e-4, atol=1e-15)
    assert "tiny values" in reasons(fast, "rebuilt")[0]
