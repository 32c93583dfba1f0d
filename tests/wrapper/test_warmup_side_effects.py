"""`explain` and `warmup` make a call many times, and must leave no trace of that."""

import copy
import random
import sys
import types

import pytest
import torch
from helpers import Forward, compiled_call, mlp, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.wrapper import explanation, saved_state

X = torch.linspace(-1, 1, 24).reshape(3, 8)
STEPS = 0
pytestmark = pytest.mark.filterwarnings("ignore::torch_modcache.ModcacheWarning")
either = pytest.mark.parametrize("rehearse", [modcache.explain, modcache.warmup])


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(explanation, "_SECONDS_OF_TIMING", 0)


class Trainer(nn.Module):
    epochs = 0

    def __init__(self):
        super().__init__()
        self.net, self.losses = mlp(), []
        self.optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)

    def step(self, x):
        global STEPS
        (loss := self.net(x * random.random()).square().mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.losses.append(loss.item())
        Trainer.epochs += 1
        STEPS += 1
        return loss


@either
@pytest.mark.parametrize("earlier_steps", [0, 2])
@torch.enable_grad()
def test_a_method_that_steps_an_optimizer(rehearse, earlier_steps):
    def train(interlude):
        torch.manual_seed(0)
        random.seed(0)
        model = Trainer()
        for _ in range(earlier_steps):
            model.step(X)
        model.net(X).sum().backward()
        counters = STEPS, Trainer.epochs
        interlude(model)
        assert counters == (STEPS, Trainer.epochs)
        model.step(X)
        return model.state_dict(), model.optimizer.state_dict()["state"], model.losses, model.schedule.get_last_lr()

    def interlude(model):
        rehearse((fast := wrap(model)).step, X)
        assert modcache.report(fast).compiles

    torch.testing.assert_close(train(interlude), train(lambda _: None), rtol=0, atol=0)


@pytest.mark.slow
@either
@torch.enable_grad()
def test_a_function_that_updates_weights_by_hand(rehearse):
    model, calls = mlp(), 0

    def step(x):
        nonlocal calls
        model(x).sum().backward()
        if (calls := calls + 1) % 2 == 0:
            model[0].weight.data -= model[0].weight.grad
            model[2].bias.data = model[2].bias + 1

    before = copy.deepcopy(model.state_dict())
    rehearse(wrap(step), x := X.clone().requires_grad_())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert calls == 0 and all(one.grad is None for one in (x, *model.parameters()))


@either
def test_a_flag_goes_back_with_the_buffer_that_was_set_under_it(rehearse):
    def forward(self, x):
        if not self.is_ready:
            self.mean.copy_(x.mean())
            self.is_ready = True
        return x - self.mean

    rehearse(fast := wrap(Forward(forward, is_ready=False, mean=nn.Buffer(torch.zeros(())))), X)
    torch.testing.assert_close(fast(X + 5), X)


def test_only_warmup_keeps_what_a_first_call_sets_up():
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8)
        return x + self.table

    modcache.explain(fast := wrap(model := Forward(forward, table=None)), X)
    assert model.table is None
    modcache.warmup(fast, X)
    torch.testing.assert_close(compiled_call(fast, X), X + torch.arange(8))


def test_a_call_that_raises_leaves_nothing_behind():
    def forward(self, x):
        self.seen.append(self.weight.add_(1))
        raise KeyError

    with pytest.raises(KeyError):
        modcache.warmup(wrap(model := Forward(forward, seen=[], weight=nn.Parameter(torch.zeros(2)))), X)
    assert model.seen == [] and not model.weight.any()


def test_a_change_that_cannot_be_undone_is_reported(monkeypatch):
    monkeypatch.setattr(saved_state, "MOST_BYTES_FOR_INFERENCE", 16)
    model = Forward(lambda self, x: x + self.weight.add_(1), weight=nn.Parameter(torch.zeros(8)))
    with pytest.warns(modcache.ModcacheWarning, match="too large"):
        modcache.warmup(wrap(model), X)


@pytest.mark.parametrize(
    ("folder", "name", "is_put_back"),
    [
        ("base/site-packages", "registry", False),
        ("checkout", "transformers.registry", False),
        ("app", "registry", True),
    ],
)
def test_only_the_programs_own_globals_are_put_back(monkeypatch, tmp_path, folder, name, is_put_back):
    """A library's registry must go on agreeing with what it has registered elsewhere, wherever it is installed."""
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    module.__file__ = str(tmp_path / folder / "registry.py")
    exec("KNOWN = set()\ndef register(x):\n    KNOWN.add(1)\n    return x", vars(module))
    modcache.explain(Forward(lambda m, x: m.net(m.register(x)), net=mlp(), register=module.register), X)
    assert (not module.KNOWN) == is_put_back
