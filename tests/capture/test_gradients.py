"""Gradients of ordinary code in which a trace can easily part from eager."""

import copy

import pytest
import torch
from helpers import Forward, assert_compiled, compiled_call, wrap
from torch import nn
from torch.nn import functional

import torch_modcache as modcache

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def accumulates(start):
    def forward(self, x):
        total = start(x)
        total += self.a(x)
        return self.b(total)

    return forward


def fills_a_slice(self, x):
    total = torch.zeros_like(x)
    total[:, :4] = self.a(x)[:, 4:]
    return self.b(total)


def keeps_a_detached_name(self, x):
    total = torch.zeros_like(x)
    detached = total.detach()
    total += self.a(x)
    return self.b(total * detached)


def writes_through_a_detached_name(self, x):
    total = torch.zeros_like(x)
    detached = total.detach()
    detached += self.a(x)
    return self.b(total * detached)


def attends(self, x):
    heads = self.a(x).view(1, 3, 2, 4).transpose(1, 2)
    return self.b(
        functional.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True).reshape(3, 8)
    )


STARTS = {
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
    "full_like": lambda x: torch.full_like(x, 2),
    "new_zeros": lambda x: x.new_zeros(3, 8),
    "zeros": lambda x: torch.zeros(3, 8),
    "a list": lambda x: torch.tensor([[0.5] * 8] * 3),
    "a detached copy": lambda x: x.clone().detach(),
}
TRAINED = {
    **{f"adds to {name}": accumulates(start) for name, start in STARTS.items()},
    **{one.__name__: one for one in (fills_a_slice, keeps_a_detached_name, writes_through_a_detached_name, attends)},
    "sgn alone": lambda self, x: self.b(self.a(x).sgn()),
    "sgn": lambda self, x: self.b(self.a(x).sgn() + x),
}


@pytest.mark.parametrize("name", TRAINED)
@torch.enable_grad()
def test_gradients(name):
    plain = Forward(TRAINED[name], a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    fast = wrap(copy.deepcopy(plain), strict=True)
    for module in (plain, fast) * 3:
        module.zero_grad()
        module(X).sin().sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in one.parameters()] for one in (fast, plain)))
    assert fast.a.weight.grad is not None and modcache.report(fast).compiled_calls == 2
    assert_compiled(fast)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(8, 16, 1, 2),
        lambda: nn.Conv2d(8, 16, 1, (3, 1), padding=(1, 2), groups=2, bias=False),
        lambda: nn.ConvTranspose2d(8, 4, 1, 2, padding=1, output_padding=1),
    ],
    ids=["plain", "padded and grouped", "transposed"],
)
@torch.enable_grad()
def test_a_strided_window_of_one_pixel_over_few_channels(layer):
    """Torch's kernel would corrupt the heap when the checks run it channels-last on three threads."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), layer())
    fast = wrap(model, strict=True)
    for side in (12, 15, 18):
        modcache.warmup(fast, image := torch.randn(2, 3, side, side))
        results = compiled_call(fast, image), model(image)
        ours, theirs = (torch.autograd.grad(one.sin().sum(), model.parameters()) for one in results)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
