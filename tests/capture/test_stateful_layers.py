"""Layers that keep something in Python between calls: a derived weight, or a grid for the latest size."""

import warnings

import pytest
import torch
from helpers import compiled_call, counts, wrap
from torch import nn
from torch.nn.utils import prune

import torch_modcache as modcache

HOOKS = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


def with_hooks(kind):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        return nn.Sequential(HOOKS[kind](nn.Conv1d(2, 4, 3)), nn.ReLU(), HOOKS[kind](nn.Conv1d(4, 2, 3)))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", HOOKS)
def test_weights_that_a_hook_derives(kind, trains):
    plain, fast = with_hooks(kind).train(trains), wrap(with_hooks(kind).train(trains), strict=True)
    for length in (7, 7, 9, 9, 12, 15):
        x, seen = torch.randn(2, 2, length), []
        for model in (fast, plain):
            with torch.set_grad_enabled(trains):
                result = model(x)
                if trains:
                    result.square().sum().backward()
            seen.append((result, model[0].weight, model.state_dict(), [one.grad for one in model.parameters()]))
        torch.testing.assert_close(*seen)
        for weight in (*fast.parameters(), *plain.parameters()):
            weight += 0.05
    report = modcache.report(fast)
    assert (report.traces, report.compiled_calls, report.compiled_share) == (2, 4, 1)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.grid = nn.Conv2d(8, 2, 1), torch.empty(0)

    def forward(self, x):
        boxes = self.convolution(x)
        if self.grid.shape[-2:] != x.shape[-2:]:
            self.grid = torch.stack(torch.meshgrid(*map(torch.arange, x.shape[-2:]), indexing="ij")).float()
        return boxes.sigmoid() + self.grid


@pytest.mark.slow
def test_a_head_that_caches_its_grid_with_two_sizes_in_turn():
    def detector():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 3), Head()).eval()

    fast, plain = wrap(detector(), strict=True), detector()
    for side in (12, 16) * 6:
        torch.testing.assert_close(fast(x := torch.randn(1, 3, side, side)), plain(x))
    before = counts(fast)
    for side in (12, 16, 20, 12, 24):
        torch.testing.assert_close(compiled_call(fast, x := torch.randn(1, 3, side, side), share=0.98), plain(x))
        torch.testing.assert_close(fast[-1].grid, plain[-1].grid)
    assert counts(fast) == before
