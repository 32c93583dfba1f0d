"""A loaded model lets go of the weights that its panels hold, and brings them back when they are needed."""

import ctypes
import itertools
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import TESTS, wrap

import torch_modcache as modcache
from tests.packing.test_formats import sources
from torch_modcache import internals
from torch_modcache.encryption.memory import address_of
from torch_modcache.executor.prepared import PreparedPart
from torch_modcache.executor.stretches import Stretch
from torch_modcache.native.running import ProgramFunction
from torch_modcache.packing.panel_rows import PanelRows

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="discarded pages read as zeros")]

KEY = TESTS / "formats" / "not-secret.key"
LAYERS = 3


class Layers(torch.nn.Module):
    """Two layers are joined in the middle of a panel."""

    def __init__(self):
        super().__init__()
        self.left, self.right = torch.nn.Linear(512, 200), torch.nn.Linear(512, 312)
        self.last = torch.nn.Linear(512, 130)

    def forward(self, x):
        return self.last(torch.cat([self.left(x).relu(), self.right(x).tanh()], -1))


@pytest.fixture(scope="module", params=[None, "int8"])
def file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("once")
    fast = wrap(Layers().eval(), strict=True, precision=request.param, cache=False)
    with torch.no_grad():
        for x in (torch.randn(4, 512), torch.randn(2, 3, 512)):
            modcache.warmup(fast, x)
    modcache.pack(fast, folder / "model.enc", KEY)
    return (folder / "model.enc").read_bytes()


def slots_of(run):
    return run._contents.entries[0].state.weights._slots.values()


def count_let_go(run):
    return sum(not any(ctypes.string_at(address_of(one._memory) + 2**15, 64)) for one in slots_of(run))


def lean(file):
    run, x = modcache.load(file, KEY), torch.randn(4, 512)
    expected = run(x)
    assert torch.equal(run(x), expected) and count_let_go(run) == LAYERS
    assert sources(run) == {("native", "packed")} and modcache.report(run).eager_calls == 0
    return run, x, expected


def fail(*args, **kwargs):
    raise RuntimeError("broken")


def test_the_same_bytes_come_back(file):
    run, *_ = lean(file)
    pairs = zip(run._contents.entries[0].state, modcache.load(file, KEY)._contents.entries[0].state, strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


def test_a_weight_stays_while_a_view_of_it_is_held(file):
    run, x, _ = lean(file)
    view = max(run._contents.entries[0].state, key=torch.numel).detach()[1:]
    copy = view.clone()
    run(x)
    assert torch.equal(view, copy) and count_let_go(run) == LAYERS - 1
    del view
    run(x)
    assert count_let_go(run) == LAYERS


def test_a_failing_program_falls_back_on_the_weights(file, monkeypatch):
    run, x, expected = lean(file)
    monkeypatch.setattr(Stretch, "run", fail)
    monkeypatch.setattr(ProgramFunction, "__call__", fail)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.testing.assert_close(run(x), expected, atol=0.05, rtol=0)
    assert count_let_go(run) == 0


def test_weights_come_back_whole_under_a_mode(file):
    run, *_ = lean(file)
    with internals.FakeTensorMode(allow_non_fake_inputs=True):
        weights = list(run._contents.entries[0].state)
    assert all(map(torch.equal, weights, modcache.load(file, KEY)._contents.entries[0].state))


def test_failed_calls_keep_the_weights_for_a_while(file, monkeypatch):
    (run, x, expected), fills, fill = lean(file), [], PanelRows.fill
    with monkeypatch.context() as patch:
        patch.setattr(PanelRows, "fill", lambda *args: fills.append(fill(*args)))
        patch.setattr(Stretch, "run", fail)
        assert all(torch.equal(run(x), expected) for _ in range(5))
    assert len(fills) == 2 * LAYERS and count_let_go(run) == 0
    assert all(torch.equal(run(x), expected) for _ in range(16)) and count_let_go(run) == LAYERS


def test_a_later_plan_shares_the_panels(file):
    run, *_ = lean(file)
    parts, other = set(PreparedPart._shared.values()), torch.randn(2, 3, 512)
    first = run(other)
    assert torch.equal(run(other), first) and count_let_go(run) == LAYERS
    assert parts.issuperset(PreparedPart._shared.values()) and modcache.report(run).eager_calls == 0
    assert torch.equal(modcache.load(file, KEY)(other), first)


def test_threads_that_bring_weights_back_while_others_let_go(file, monkeypatch):
    run, x, expected = lean(file)
    turns, usual = itertools.cycle([False, False, True]), Stretch.run
    monkeypatch.setattr(Stretch, "run", lambda *args: fail() if next(turns) else usual(*args))
    originals = list(modcache.load(file, KEY)._contents.entries[0].state)

    def is_right(_):
        return torch.equal(run(x), expected) and all(map(torch.equal, run._contents.entries[0].state, originals))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, range(60)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_brings_them_back(file):
    run, x, expected = lean(file)
    originals = list(modcache.load(file, KEY)._contents.entries[0].state)
    if not (child := os.fork()):
        is_right = False
        try:
            is_right = all(map(torch.equal, run._contents.entries[0].state, originals)) and torch.allclose(
                run(x), expected
            )
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0 and count_let_go(run) == LAYERS
