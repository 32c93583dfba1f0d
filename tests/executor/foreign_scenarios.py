"""Run by test_transfers.py, in a process of their own."""

import copy
import gc
from functools import partial

import helpers
import pytest
import torch
from helpers import Forward, check, compiled_call, mlp, placed, reasons, stack
from torch import nn

import torch_modcache as modcache
from tests.executor import foreign_device
from tests.executor.foreign_device import Card
from torch_modcache import internals
from torch_modcache.devices import best_present, find_device
from torch_modcache.guards.watcher import MACHINERY, Watcher
from torch_modcache.packages import Packages

X = torch.linspace(-1, 1, 24).reshape(3, 8)
BOTH = [Card.name, "cpu"]
wrap = partial(helpers.wrap, backend="eager")  # no compiler knows the card


@pytest.fixture(autouse=True)
def healthy():
    yield
    Card.lost = Card.full = False
    modcache.enable(Card.name)


def transfers(fast, *args):
    Card.uploads = Card.downloads = 0
    compiled_call(fast, *args)
    return Card.uploads, Card.downloads


def test_found_through_torch_accelerator():
    torch.ones(1, device=Card.name)  # its first operator imports much of torch, which can outlast a probe
    assert best_present() == BOTH and find_device("toy").diagnose() is None


def skips(self, x):
    early = self.first(x)
    return self.third(self.second(early + x) + early) + x


def test_each_tensor_moves_once_and_outputs_come_home():
    model = Forward(skips, first=nn.Linear(8, 8), second=nn.Linear(8, 8), third=nn.Linear(8, 8))
    check(fast := wrap(model, devices=BOTH, placement={"second": "cpu"}), model, X)
    assert placed(fast) == [Card.name, "cpu", Card.name]
    # Up: x, and what `second` returns. Down: what `second` reads, and the result. `early` never leaves.
    assert transfers(fast, X) == (2, 2) and fast(X).device.type == "cpu"
    assert [subgraph.copies_weights for subgraph in modcache.report(fast).subgraphs] == [True, False, True]


def test_weights_are_copied_once_and_again_when_they_change():
    model = stack()
    model[2].up.weight = model[1].up.weight
    modcache.warmup(fast := wrap(model, devices=BOTH), X)
    assert len(Card.tensors) == len(list(model.parameters())) and transfers(fast, X) == (1, 1)
    for change in (lambda weight: weight[7].add_(1), lambda weight: weight.data.mul_(2)):
        change(model[1].up.weight)
        assert transfers(fast, X) == (2, 1)
        check(fast, model, X)
    model.load_state_dict(stack().state_dict())
    check(fast, model, X)


def attends(self, x):
    heads = self.layer(x + torch.arange(x.shape[-1], device=x.device)).unflatten(-1, (2, 4))[None]
    self.calls += 1
    return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True), heads[0, 0]


@pytest.mark.parametrize("fault", ["lost", "full"])
def test_factories_attention_buffers_and_strides_are_right_on_each_device(fault):
    plain = Forward(attends, layer=nn.Linear(8, 8), calls=nn.Buffer(torch.zeros(1)))
    fast = wrap(copy.deepcopy(plain), devices=BOTH)
    x = torch.randn(5, 16)[1:, ::2]
    for broken, device in [(False, Card.name), (False, Card.name), (True, "cpu"), (False, Card.name)]:
        setattr(Card, fault, broken)
        if not broken:
            modcache.wait(fast)
        torch.testing.assert_close((fast(x), fast.calls), (plain(x), plain.calls))
        assert placed(fast) == [device]
        if broken:
            gc.collect()
            assert not Card.tensors
    assert modcache.report(fast).compiled_calls == 2  # the call that met the fault ran on eager kernels


def test_results_lost_with_the_device_are_computed_again(monkeypatch):
    check(fast := wrap(model := stack(), devices=BOTH), model, X)
    device, steps = find_device(Card.name), []

    def dying(function):
        def run(arguments):
            steps.append(1)
            Card.lost = len(steps) == 3
            return function(arguments)

        return run

    monkeypatch.setattr(device, "wrap", dying)
    modcache.enable(Card.name)  # so that the routes are laid anew
    torch.testing.assert_close(fast(X), model(X))
    assert set(placed(fast)) == {"cpu"} and "the device is gone" in reasons(fast, "move")[0]


@torch.enable_grad()
def test_gradients_of_attention_away_from_the_weights():
    plain = Forward(attends, layer=nn.Linear(8, 8), calls=nn.Buffer(torch.zeros(1)))
    fast = wrap(copy.deepcopy(plain), devices=BOTH, strict=True)
    for module in (plain, fast) * 3:
        module(X)[0].sin().sum().backward()
    torch.testing.assert_close(fast.layer.weight.grad, plain.layer.weight.grad, rtol=1e-4, atol=1e-4)
    assert set(placed(fast)) == {Card.name} and modcache.report(fast).compiled_calls == 2


def test_a_kernel_that_the_device_gets_wrong_sends_its_subgraph_home(monkeypatch):
    compute = foreign_device.compute

    def with_a_wrong_relu(func, args, kwargs):
        return compute(torch.ops.aten.abs.default if func is torch.ops.aten.relu.default else func, args, kwargs)

    monkeypatch.setattr(foreign_device, "compute", with_a_wrong_relu)
    fast = wrap(model := mlp(), devices=BOTH)
    for _ in range(3):
        torch.testing.assert_close(fast(X), model(X))
    assert placed(fast) == ["cpu"] and "differently from torch" in reasons(fast, "move")[0]


def test_users_error_on_the_device_moves_nothing():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 2))
    check(fast := wrap(model, devices=BOTH), model, torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 10]))
    assert placed(fast) == [Card.name]


def test_model_that_lives_on_the_device(monkeypatch):
    monkeypatch.setattr("torch_modcache.guards.call.ORDINARY_TENSORS", (torch.Tensor, type(X.to(Card.name))))
    # To the guards, a device written in Python would look like a part of the model.
    monkeypatch.setattr(Watcher, "_skipped", Packages(*MACHINERY, *internals.OPERATOR_PACKAGES, Card.__module__))
    weight, x = torch.randn(8, 8).to(Card.name), X.to(Card.name)
    fast = wrap(Forward(lambda self, x: (x @ self.weight).relu(), weight=weight))
    expected = (X @ weight.cpu()).relu()
    fast(x)
    for switch, device in [(modcache.enable, Card.name), (modcache.disable, "cpu"), (modcache.enable, Card.name)]:
        switch(Card.name)
        modcache.wait(fast)
        result = compiled_call(fast, x)
        torch.testing.assert_close(result.cpu(), expected)
        assert result.device == x.device and placed(fast) == [device]
    Card.lost = True
    for _ in range(2):
        with pytest.raises(modcache.NoDeviceError, match="only copy"):
            fast(x)
