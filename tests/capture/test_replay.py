"""A trace that copies the nodes of earlier calls gives the same plan as one that runs every operator."""

import pytest
import torch
from helpers import Forward, assert_compiled, check, stack, wrap
from language_models import language_model, prompt
from torch import nn

from torch_modcache.capture import replay
from torch_modcache.planning.stages import Observed


@pytest.fixture
def replayed(monkeypatch):
    """Makes each trace both ways, and collects the recordings that are replayed."""
    recordings, trace, replay_one = [], Observed.trace, replay.Replays._replay

    def counted(self, recording, tensors):
        recordings.append(recording)
        return replay_one(self, recording, tensors)

    def both_ways(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(replay, "_REPLAYED", set())
            expected = trace(*args, **kwargs).plan.to_json()
        traced = trace(*args, **kwargs)
        if traced.plan.to_json() != expected:
            pytest.fail("the plans differ")
        return traced

    monkeypatch.setattr(replay.Replays, "_replay", counted)
    monkeypatch.setattr(Observed, "trace", both_ways)
    return recordings


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
def test_repeated_layers(replayed, mode, dynamic):
    model = stack()
    with mode():
        check(wrap(model, dynamic=dynamic), model, torch.randn(2, 5, 8))
    assert len(replayed) >= 9  # two linear layers and a sum, in three of the blocks


def unequal_numbers(_, x, y):
    return x * 1, x * 1.0, x * 2, 1 / (x * 0.0), 1 / (x * -0.0), x[:, 1:], x[:, :-1], y * 2


def equal_operands(_, x, y):
    return x * x, x * y, y * x, y - y, y - x, x - y


def other_layouts(_, x, y):
    return x.reshape(-1) + 1, y.t().reshape(-1) + 1, y.reshape(-1) + 1, x.t().contiguous(), y.contiguous()


def changed_through_a_view(_, x, y):
    first, second = x + 1, y + 1
    first.view(-1)[:3].zero_()
    second.view(-1)[:3].add_(5)
    return first, second, second.t(), first.t()


def reshaped_in_place(_, x, y):
    z = x + 1
    before = z * 2
    z.unsqueeze_(0)
    return before, z * 2, y + 1


def in_place_activations(_, x, y):
    return [nn.functional.silu(one + 1, inplace=True) for one in (x, y)]


def into_a_given_tensor(_, x, y):
    return [torch.mul(one, 3, out=one + 1) for one in (x, y)]


def with_weights(self, x, y):
    return x.to(self.unread) @ self.first, y.to(self.unread) @ self.second, x @ self.first


@pytest.mark.parametrize(
    "function",
    [
        unequal_numbers,
        equal_operands,
        other_layouts,
        changed_through_a_view,
        reshaped_in_place,
        in_place_activations,
        into_a_given_tensor,
        with_weights,
    ],
)
def test_calls_that_are_nearly_alike(replayed, function):
    model = Forward(function, **{name: nn.Parameter(torch.randn(4, 4)) for name in ("first", "second", "unread")})
    check(wrap(model), model, torch.randn(4, 4), torch.randn(4, 4))
    assert replayed


@torch.enable_grad()
def test_a_trace_with_gradients_replays_nothing(replayed):
    def forward(self, x):
        written, other = x + 0, x + 0
        detached = written.detach()
        written.add_(self.linear(x))
        with torch.no_grad():
            first, second = other * 2, detached * 2
        return written * second + first

    model = Forward(forward, linear=nn.Linear(4, 4))
    check(wrap(model), model, torch.randn(4, 4))
    assert not replayed


@pytest.mark.slow
def test_generation(replayed):
    model, inputs = language_model("llama"), prompt(2, 5, padding=1) | {"max_new_tokens": 3, "min_new_tokens": 3}
    fast = wrap(model)
    fast.generate(**inputs)
    assert torch.equal(fast.generate(**inputs), model.generate(**inputs))
    assert_compiled(fast)
    assert len(replayed) > 100
