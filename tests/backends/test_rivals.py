"""Choosing a back end by measurement."""

import time

import pytest
import torch
from helpers import Forward, check, compiled_call, forget_process_state, mlp, reasons, stack
from torch import nn

import torch_modcache as modcache
from torch_modcache import backends
from torch_modcache.backends import Code, Interpreter
from torch_modcache.executor import autotune

X = torch.randn(3, 8)


class Rival:
    isolated, stored = False, True

    def __init__(self, name, delay=0.0, error=0.0):
        self.name, self.delay, self.error, self.runs = name, delay, error, 0

    def unavailable(self, device):
        return None

    def target(self, device):
        return {}

    def compile(self, graph, device, examples):
        return Code(b"")

    def load(self, data, graph, device):
        def run(arguments):
            self.runs += 1
            time.sleep(self.delay)
            return [tensor + self.error for tensor in Interpreter(graph)(arguments)]

        return run


@pytest.fixture
def rivals(monkeypatch):
    def enter(default, *others):
        monkeypatch.setattr(backends, "_backends", {one.name: one for one in others} | {"native": default})
        monkeypatch.setattr(autotune, "backend_names", lambda: [one.name for one in others])

    return enter


@pytest.mark.parametrize("background", [False, True])
def test_the_fastest_that_matches_eager_wins_and_the_choice_is_cached(rivals, background):
    rivals(Rival("native", 0.02), wrong := Rival("wrong", error=0.1), Rival("quick", 0.002), Rival("slow", 0.03))
    for warm in (False, True):
        forget_process_state()
        wrong.runs = 0
        fast = modcache.wrap(model := mlp(), freeze=True, background=background)
        modcache.warmup(fast, X)
        check(fast, model, X)
        report = modcache.report(fast)
        assert [part.backend for part in report.subgraphs] == ["quick"] and (wrong.runs == 0) == warm
        assert list(report.timings) == ["native", "quick", "slow"] and "back end timed" in repr(report)
        assert warm or "wrong does not match eager, and is left out" in reasons(fast, "miss")


def test_nothing_is_timed_unless_frozen_and_left_to_choose(rivals):
    rivals(Rival("native"), rival := Rival("quick"))
    for options in ({}, {"freeze": True, "backend": "native"}, {"freeze": True, "devices": "cpu"}):
        check(modcache.wrap(model := mlp(), background=False, **options), model, X)
    assert rival.runs == 0


@pytest.mark.slow
def test_openvino_takes_the_subgraphs_that_it_can(rivals):
    rivals(Rival("native", 0.02), backends.find_backend("openvino-cpu"))
    model = Forward(lambda m, ids: m.body(m.table(ids)), table=nn.Embedding(9, 8), body=stack(3))
    fast, ids = modcache.wrap(model, freeze=True, strict=True), torch.tensor([1, 2])
    modcache.warmup(fast, ids)
    torch.testing.assert_close(compiled_call(fast, ids), model(ids), rtol=1e-4, atol=1e-4)
    assert [part.backend for part in modcache.report(fast).subgraphs] == ["native", *["openvino-cpu"] * 4]
    with pytest.raises(IndexError):
        fast(ids + 8)
