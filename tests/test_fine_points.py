"""Ordinary code in which a trace can easily part from eager. Each must be compiled, and right."""

import copy
import math
import numbers

import pytest
import torch
from helpers import Forward, check, compiled_call, counts, reasons, wrap
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_modcache as modcache
from torch_modcache.backends import find_backend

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


@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.5).eval(), nn.Dropout(0.0), nn.Dropout1d().eval(), nn.AlphaDropout().eval()], ids=repr
)
def test_dropout_with_nothing_to_drop_returns_its_input(layer):
    fast = wrap(model := Forward(lambda m, x: (m.layer(x), x + 1), layer=layer), strict=True)
    check(fast, model, X)
    assert compiled_call(fast, X)[0].data_ptr() == X.data_ptr()


def test_unpooling_keeps_channels_last():
    model = Forward(lambda m, x: functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2))
    x = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    check(fast := wrap(model, strict=True), model, x)
    assert compiled_call(fast, x).stride() == model(x).stride()


def matches_int(self, x):
    match x.shape[0]:
        case int():
            return x.clamp(max=20)
    return x


# Each has the same result either way at the sizes that are traced.
SIZED = {
    "isinstance": (lambda m, x: x.clamp(max=20) if isinstance(x.shape[0], int) else x + 0, True),
    "abstract class": (lambda m, x: x.clamp(max=20) if isinstance(len(x), numbers.Integral) else x + 0, True),
    "float": (lambda m, x: x.clamp(max=20) if isinstance(len(x) / 2, float) else x + 0, True),
    "type": (lambda m, x: x.clamp(max=20) if type(x.shape[0]) is int else x + 0, False),
    "match": (matches_int, False),
    "int of floats": (lambda m, x: x[: int(len(x) * 0.7 + len(x) * 0.1)] + 1, False),
    "sum of floats": (lambda m, x: x[: math.floor(len(x) * 0.7 + len(x) * 0.1)] + 1, True),
    "product of floats": (lambda m, x: x[: math.floor(len(x) * 0.1 * 3 * 3)] + 1, True),
    "difference of floats": (lambda m, x: x[: math.floor(len(x) - len(x) * 0.9 + 2)] + 1, True),
}


@pytest.mark.parametrize("name", SIZED)
def test_python_on_dynamic_sizes(name):
    forward, stays_dynamic = SIZED[name]
    fast = wrap(model := Forward(forward), strict=True)
    for length in (7, 9, *(range(10, 200, 5) if stays_dynamic else [10, 30])):
        check(fast, model, torch.arange(length, dtype=torch.float32))
    assert (counts(fast)[0] == 2) == stays_dynamic


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_upsampling_by_a_fraction(mode):
    fast = wrap(model := nn.Upsample(scale_factor=1.1, mode=mode), strict=True)
    for side in (20, 30, 4, 11):
        check(fast, model, torch.randn(1, 2, side, side))
    assert counts(fast)[0] == 2


@pytest.mark.parametrize("backend", ["eager", "torchscript", pytest.param("inductor", marks=pytest.mark.native)])
def test_twelve_dynamic_lengths(backend):
    if obstacle := find_backend(backend).unavailable("cpu"):
        pytest.skip(obstacle)
    fast = wrap(model := Forward(lambda m, xs: torch.cat(xs).sin()), backend=backend, strict=True)
    for start, step in [(50, 3), (60, 7), (90, 10)]:
        check(fast, model, [torch.randn(start + number * step) for number in range(12)])
    assert counts(fast)[0] == 2


def test_a_long_chain_of_views():
    def forward(self, x):
        for _ in range(1200):
            x = x.t()
        return x + 1

    check(wrap(model := Forward(forward), strict=True), model, X)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32():
    model, x = Forward(lambda m, x: torch.cat([x, x])), torch.complex(X, X).to(torch.complex32)
    check(wrap(model, strict=True), model, x)


def test_a_choice_of_attention_kernel_gets_its_own_plan():
    fast = wrap(model := Forward(attends, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), strict=True)
    check(fast, model, X)
    with sdpa_kernel(SDPBackend.MATH):
        check(fast, model, X)
        with torch.profiler.profile() as profile:
            assert torch.equal(compiled_call(fast, X), model(X))
    assert not any("flash" in event.name for event in profile.events())
    assert "choice of kernels" in "".join(reasons(fast, "miss"))
