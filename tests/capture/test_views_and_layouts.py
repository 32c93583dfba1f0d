"""Results keep the aliases, strides and dtypes that they have in eager."""

import pytest
import torch
from helpers import Forward, check, compiled_call, wrap
from torch import nn
from torch.nn import functional

from torch_modcache.capture import trace

X = torch.linspace(-1, 1, 24).reshape(3, 8)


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
    check(fast := wrap(model, strict=True), model, x, share=0.5)
    assert compiled_call(fast, x, share=0.5).stride() == model(x).stride()


@pytest.mark.slow
def test_a_long_chain_of_views():
    def forward(self, x):
        for _ in range(1200):
            x = x.t()
        return x + 1

    check(wrap(model := Forward(forward), strict=True), model, X)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def changes_in_place(self, x, is_viewed):
    hidden = self.convolution(x)
    view = hidden[0] if is_viewed else x
    hidden += x
    return hidden.relu_(), view * 2


@pytest.mark.parametrize("is_viewed", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_change_in_place_is_replayed_only_if_a_view_could_see_it(is_viewed, layout, monkeypatch):
    replays, replay = [], trace.without_mutation
    monkeypatch.setattr(trace, "without_mutation", lambda *args: replays.append(1) or replay(*args))
    model = Forward(changes_in_place, convolution=torch.nn.Conv2d(3, 3, 1))
    check(wrap(model, strict=True), model, torch.randn(2, 3, 4, 4).contiguous(memory_format=layout), is_viewed)
    assert bool(replays) == is_viewed


@pytest.mark.parametrize("reshape", [lambda x: x.unsqueeze_(0), torch.Tensor.t_], ids=["unsqueeze_", "t_"])
@pytest.mark.parametrize("layer", [nn.Linear(8, 4), nn.BatchNorm1d(8).eval()], ids=["linear", "batch norm"])
def test_forward_sees_a_change_of_shape_after_a_change_in_place(layer, reshape):
    def forward(self, x):
        hidden = self.layer(x).relu_()
        reshape(hidden)
        return hidden * len(hidden)

    with torch.no_grad():
        check(wrap(model := Forward(forward, layer=layer), strict=True), model, X)


def test_complex32():
    model, x = Forward(lambda m, x: torch.cat([x, x])), torch.complex(X, X).to(torch.complex32)
    check(wrap(model, strict=True), model, x)
