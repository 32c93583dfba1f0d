"""Weights that are prepared once, and the layers that read them."""

import copy

import pytest
import torch
from helpers import Forward, compiled_call, counts, forget_process_state, reasons, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.executor.prepared import PreparedWeights
from torch_modcache.wrapper.module import dispatcher_of


def assert_close(fast, model, *args):
    torch.testing.assert_close(compiled_call(fast, *args), model(*args), rtol=1e-4, atol=1e-4, equal_nan=True)


def randomized(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                tensor.uniform_(0.5, 1.5)
    return model.eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(5, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5)

    def forward(self, x):
        return torch.relu(self.norm(self.convolution(x)) + x)


class Awkward(nn.Module):
    """Sizes that fill no vector and no tile."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(37, 19), nn.Linear(37, 70), nn.Linear(37, 1, bias=False)
        self.wide, self.grouped = nn.Conv2d(5, 83, (1, 3), (2, 1), (0, 2)), nn.Conv2d(83, 83, 3, groups=83, padding=1)
        self.residual, self.norm, self.table = Residual(), nn.BatchNorm2d(83), nn.Parameter(torch.randn(4))

    def forward(self, x, image):
        features = self.norm(self.grouped(self.wide(self.residual(image))))
        return self.query(x), self.key(x), self.value(x), features.view(len(image), -1), self.table.exp()


@pytest.mark.parametrize(
    ("backend", "freeze"),
    [
        ("native", False),
        ("native", True),
        pytest.param("inductor", True, marks=[pytest.mark.inductor, pytest.mark.lengthy]),
    ],
)
def test_layers_at_every_remainder(backend, freeze):
    model = randomized(Awkward())
    wrap(model)(torch.randn(50, 37), torch.randn(2, 5, 9, 11))  # so that the next plan has dynamic sizes
    fast = wrap(model, backend=backend, freeze=freeze, strict=True)
    modcache.warmup(fast, torch.randn(51, 37), torch.randn(3, 5, 9, 11))
    for rows in [*range(2, 20), 63, 64, 65, 97, 200]:
        assert_close(fast, model, torch.randn(rows, 37), torch.randn(2 + rows % 3, 5, 9, 11))
    x, image = torch.randn(7, 37), torch.randn(2, 5, 9, 11)
    x[1, 2], image[0, 0, 0, 0] = torch.inf, torch.nan
    fast(x, image)[-1].zero_()
    assert_close(fast, model, x, image)

    (subgraph,) = modcache.report(fast).subgraphs
    assert subgraph.copies_weights == freeze and not reasons(fast, "rebuilt")


def test_modules_with_one_plan_each_keep_their_prepared_weights(monkeypatch):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x) if x.abs().sum() > 0 else x  # so each layer is served by itself
        return x

    model, x = Forward(forward, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(3))), torch.randn(8, 64)
    made, prepare = [], PreparedWeights.__init__
    monkeypatch.setattr(PreparedWeights, "__init__", lambda *args: made.append(1) or prepare(*args))
    modcache.warmup(fast := wrap(model, freeze=True), x)
    fast(x)
    assert len(made) >= 3
    made.clear()
    torch.testing.assert_close(fast(x), model(x))
    assert not made


def test_weights_are_prepared_once_shared_by_no_code_and_prepared_again(monkeypatch):
    made, prepare = [], PreparedWeights.__init__
    monkeypatch.setattr(PreparedWeights, "__init__", lambda *args: made.append(1) or prepare(*args))
    model, other = (randomized(nn.Sequential(*[Residual() for _ in range(8)])) for _ in range(2))
    fast, image = wrap(model, freeze=True, strict=True), torch.randn(1, 5, 4, 4)
    modcache.warmup(fast, image)
    for _ in range(3):
        assert_close(fast, model, image)
    assert len(made) == 8 and counts(fast) == (1, 3)  # the first block and the last have the caller's layout
    plan = dispatcher_of(fast).session.uses.in_last_call[""].sized.plan
    assert plan.graphs[plan.subgraphs[3].graph].inputs[0].strides == [80, 1, 20, 5]
    fast.load_state_dict(other.state_dict())
    assert_close(fast, other, image)
    forget_process_state()
    modcache.warmup(again := wrap(other, freeze=True), image)
    assert_close(again, other, image)
    assert len(made) == 24 and counts(again) == (0, 0)


def test_frozen_weights_follow_a_fused_optimizer():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    modcache.warmup(fast := wrap(model, freeze=True, strict=True), x := torch.randn(4, 64))
    before = copy.deepcopy(model)
    model[0].weight.grad = torch.zeros(64, 64).index_fill(0, torch.arange(8, 56), 1)  # both ends stay as they are
    torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0, fused=True).step()
    torch.testing.assert_close(compiled_call(fast, x), model(x))
    assert not torch.allclose(model(x), before(x))
