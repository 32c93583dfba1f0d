"""A plan with gradients is compared with the plain model in the layout that its convolutions have."""

import copy

import pytest
import torch
from helpers import Forward, assert_compiled, compiled_call, reasons, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.capture import backward
from torch_modcache.checking import tolerance
from torch_modcache.planning import verify


def convolutional():
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(2)]
    return nn.Sequential(*(one for layer in layers for one in layer)).train()


def train(model, x):
    with torch.enable_grad():
        for _ in range(3):
            model.zero_grad()
            model(x).sin().sum().backward()
    return [weight.grad for weight in model.parameters()]


def test_gradients_that_the_layout_has_moved_need_no_noise(monkeypatch):
    """The sine's slope brings the last digits of the convolution's sums to the front."""
    monkeypatch.setattr(verify, "find_difference", lambda a, b, _, limit: tolerance.find_difference(a, b, None, limit))
    fast = wrap(
        Forward(lambda self, x: (self.layer(x) * 1e4).sin() * 1e-4 + x[..., 2:, 2:], layer=nn.Conv2d(32, 32, 3))
    )
    train(fast, torch.randn(2, 32, 8, 8))
    assert_compiled(fast)


@pytest.mark.parametrize("channels", [8, 16], ids=["torch's norm", "ours"])
def test_a_group_norm_keeps_its_digits_beside_a_large_mean(channels):
    model = nn.Sequential(nn.Conv2d(8, channels, 3), nn.GroupNorm(8, channels), nn.Conv2d(channels, 8, 3))
    fast, x = wrap(model), torch.randn(2, 8, 32, 32)
    train(fast, x)
    with torch.enable_grad():
        torch.testing.assert_close(compiled_call(fast, x + 288), model(x + 288), rtol=0, atol=2e-3)


def test_a_wrong_plan_agrees_in_neither_layout(monkeypatch):
    call = backward._call_channels_last

    def wrong(operator, args, kwargs):
        result = call(operator, args, kwargs)
        return result * 1.1 if operator is torch.ops.aten.relu.default else result

    monkeypatch.setattr(backward, "_call_channels_last", wrong)
    model, x = convolutional(), torch.randn(2, 8, 6, 6)
    fast = wrap(copy.deepcopy(model), strict=False)
    with pytest.warns(match="another result than eager"):
        torch.testing.assert_close(train(fast, x), train(model, x))
    assert not modcache.report(fast).compiled_calls and reasons(fast, "eager")
