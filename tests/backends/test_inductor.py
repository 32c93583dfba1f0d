"""Real generated code. Each library takes seconds, so each model here covers several matters."""

import copy
import os
import shutil

import pytest
import torch
from helpers import ALL_BUT_DRAWS, Forward, compiled_call, own_warnings, run_script, wrap
from torch import nn

import torch_modcache as modcache

pytestmark = pytest.mark.native


def native(model, **options):
    return wrap(model, **{"backend": "auto", "strict": True, **options})


def backends(fast):
    return {subgraph.backend for subgraph in modcache.report(fast).subgraphs}


START = """
import helpers
spawned = []
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork", "os.posix_spawn") and spawned.append(event))
model, x = helpers.stack(), torch.randn(3, 8)
for weight in model.parameters():
    weight.view(-1)[:2] = torch.frombuffer(bytearray(b"MAR?" * 2), dtype=torch.float32)
fast = modcache.wrap(model, background=False, strict=True)
fast(x), fast(x)
loaded = [name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules]
finish(fast, model, x, spawned=spawned, loaded=loaded)
"""


def test_warm_start_from_a_moved_folder_needs_no_compiler(tmp_path, cache):
    cold = run_script(tmp_path / "start.py", START)
    assert (cold["traces"], cold["compiles"], cold["compiled_calls"]) == (1, 3, 3)
    assert not any(b"MAR?MAR?" in path.read_bytes() for path in cache.glob("*-*"))
    assert not any(os.access(path, os.X_OK) for path in cache.glob("*-*"))  # so a noexec mount changes nothing

    moved = shutil.move(cache, tmp_path / "moved")
    warm = run_script(tmp_path / "start.py", START, {"TORCH_MODCACHE_DIR": str(moved), "PATH": str(tmp_path)})
    assert (warm["traces"], warm["compiles"], warm["compiled_calls"]) == (0, 0, 3)
    assert {(subgraph["backend"], subgraph["origin"]) for subgraph in warm["subgraphs"]} == {("inductor", "disk")}
    assert warm["spawned"] == warm["loaded"] == [] and warm["stderr"] == ""


def lookup_and_reduce(self, ids, divisors):
    rows = self.table(ids)
    return rows.sin().sum(), rows.square().mean(0), ids // divisors


@pytest.mark.parametrize("backend", ["inductor", "compile"])
def test_any_thread_count_is_right_and_bad_values_raise(backend):
    fast = native(model := Forward(lookup_and_reduce, table=nn.Embedding(50, 64).double()), backend=backend)
    ids, divisors = torch.randint(50, (20_000,)), torch.full((20_000,), 3)
    modcache.warmup(fast, ids, divisors)
    threads = torch.get_num_threads()
    try:
        for count in (1, 8, 2):
            torch.set_num_threads(count)
            torch.testing.assert_close(compiled_call(fast, ids, divisors), model(ids, divisors))
    finally:
        torch.set_num_threads(threads)
    position = torch.tensor([19_000])
    for bad in (50, -1):
        with pytest.raises(IndexError):
            fast(ids.index_fill(0, position, bad), divisors)
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        fast(ids, divisors.index_fill(0, position, 0))
    compiled_call(fast, ids, divisors)
    assert backends(fast) == {backend}


def awkward(self, x):
    features = self.features(x).flatten(2)
    total = torch.zeros(4)
    total += features.mean((0, 2))
    x.mul_(2)
    ranks = features.sum(2).kthvalue(2).values  # an operator that generated code calls through the dispatcher
    return total, features[:, 0], features, x.clone(), ranks, torch.ones(2), x * 1, x * 1, features * 1, x.shape[0]


def test_dynamic_sizes_mutation_and_fresh_outputs():
    features = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    plain = Forward(awkward, features=features)
    fast = native(copy.deepcopy(plain))
    for batch, side in [(2, 8), (3, 9), (3, 9), (20, 12), (5, 64)]:
        ours = torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)
        theirs = ours.clone()
        result = fast(ours)
        torch.testing.assert_close((result, ours, fast.state_dict()), (plain(theirs), theirs, plain.state_dict()))
        fresh = [result[position] for position in (0, 2, 3, 5, 6, 7, 8)]
        assert len({tensor.data_ptr() for tensor in [*fresh, ours]}) == 8
        for tensor in fresh:
            tensor.add_(1)
    report = modcache.report(fast)
    assert (report.traces, report.compiled_calls, backends(fast)) == (2, 3, {"inductor"})


def test_autocast_and_random_draws():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.GELU(), nn.Linear(8, 2))
    fast, x = native(model), torch.randn(8, 5).t()
    with torch.autocast("cpu", dtype=torch.bfloat16), torch.inference_mode():
        modcache.warmup(fast, x)
        torch.manual_seed(1)
        result = compiled_call(fast, x, share=ALL_BUT_DRAWS)
        torch.manual_seed(1)
        torch.testing.assert_close(result, model(x), rtol=2e-2, atol=1e-2)
    assert backends(fast) == {"eager", "inductor"}


@pytest.mark.usefixtures("own_compiler_process")
def test_broken_compiler_costs_only_speed(monkeypatch):
    monkeypatch.setenv("CXX", shutil.which("false"))
    fast, x = native(model := nn.Linear(8, 2), strict=False), torch.ones(8)
    with pytest.warns(modcache.ModcacheWarning, match="inductor failed") as caught:
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x))
    (warning,) = own_warnings(caught)
    assert "takes over" in str(warning.message)
    assert [part.backend for part in modcache.report(fast).subgraphs] == ["torchscript"]
