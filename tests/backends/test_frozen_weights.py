"""Prepared weights, our own CPU kernels, and choosing a back end by measurement."""

import time

import pytest
import torch
from helpers import Forward, check, compiled_call, counts, forget_process_state, mlp, reasons, stack, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache import backends
from torch_modcache.backends import Code, Interpreter
from torch_modcache.backends.inductor import InductorBackend
from torch_modcache.cache import memory
from torch_modcache.executor import autotune
from torch_modcache.executor.prepared import PreparedWeights
from torch_modcache.wrapper.module import dispatcher_of

X = torch.randn(3, 8)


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


class WideVectors(InductorBackend):
    """The kernels for AVX-512, which the compiler can build from narrower vectors."""

    name = "wide vectors"

    def _capability(self):
        return "AVX512"


@pytest.mark.native
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("backend", ["inductor", "wide vectors"])
def test_kernels_at_every_remainder(backend, freeze):
    modcache.register_backend(WideVectors())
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
    entry = memory.code.get(subgraph.key).entry
    assert subgraph.copies_weights == freeze and b"aoti_torch_cpu_modcache" in entry.payload
    assert b"ConstantMap" not in entry.payload and len(entry.payload) < 400_000  # the lean build
    if freeze:
        prepares = {node[0].split(".")[1] for node in entry.header["preparation"]["graph"]["nodes"]}
        assert prepares >= {"cat", "rsqrt", "clone"}


@pytest.mark.native
def test_weights_are_prepared_once_shared_by_no_code_and_prepared_again(monkeypatch, cache):
    made, prepare = [], PreparedWeights.__init__
    monkeypatch.setattr(PreparedWeights, "__init__", lambda *args: made.append(1) or prepare(*args))
    model, other = (randomized(nn.Sequential(*[Residual() for _ in range(8)])) for _ in range(2))
    fast, image = wrap(model, backend="inductor", freeze=True, strict=True), torch.randn(1, 5, 4, 4)
    modcache.warmup(fast, image)
    for _ in range(3):
        assert_close(fast, model, image)
    assert len(made) == 8 and counts(fast) == (1, 3)  # the first block and the last have the caller's layout
    plan = dispatcher_of(fast).session.uses.in_last_call[""].sized.plan
    assert plan.graphs[plan.subgraphs[3].graph].inputs[0].strides == [80, 1, 20, 5]
    fast.load_state_dict(other.state_dict())
    assert_close(fast, other, image)
    forget_process_state()
    modcache.warmup(again := wrap(other, backend="inductor", freeze=True), image)
    assert_close(again, other, image)
    assert len(made) == 24 and counts(again) == (0, 0)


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
        monkeypatch.setattr(backends, "_backends", {one.name: one for one in others} | {"inductor": default})
        monkeypatch.setattr(autotune, "backend_names", lambda: [one.name for one in others])

    return enter


@pytest.mark.parametrize("background", [False, True])
def test_the_fastest_that_matches_eager_wins_and_the_choice_is_cached(rivals, background):
    rivals(Rival("inductor", 0.02), wrong := Rival("wrong", error=0.1), Rival("quick", 0.002), Rival("slow", 0.03))
    for warm in (False, True):
        forget_process_state()
        wrong.runs = 0
        fast = modcache.wrap(model := mlp(), freeze=True, background=background)
        modcache.warmup(fast, X)
        check(fast, model, X)
        report = modcache.report(fast)
        assert [part.backend for part in report.subgraphs] == ["quick"] and (wrong.runs == 0) == warm
        assert list(report.timings) == ["inductor", "quick", "slow"] and "back end timed" in repr(report)
        assert warm or "wrong does not match eager, and is left out" in reasons(fast, "miss")


def test_nothing_is_timed_unless_frozen_and_left_to_choose(rivals):
    rivals(Rival("inductor"), rival := Rival("quick"))
    for options in ({}, {"freeze": True, "backend": "inductor"}, {"freeze": True, "devices": "cpu"}):
        check(modcache.wrap(model := mlp(), background=False, **options), model, X)
    assert rival.runs == 0


@pytest.mark.slow
def test_openvino_takes_the_subgraphs_that_it_can(rivals):
    rivals(Rival("inductor", 0.02), backends.find_backend("openvino-cpu"))
    model = Forward(lambda m, ids: m.body(m.table(ids)), table=nn.Embedding(9, 8), body=stack(3))
    fast, ids = modcache.wrap(model, freeze=True, strict=True), torch.tensor([1, 2])
    modcache.warmup(fast, ids)
    assert_close(fast, model, ids)
    assert [part.backend for part in modcache.report(fast).subgraphs] == ["inductor", *["openvino-cpu"] * 4]
    with pytest.raises(IndexError):
        fast(ids + 8)
