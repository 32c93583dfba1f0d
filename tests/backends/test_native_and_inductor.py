"""What both must get right. Inductor takes seconds for a library, so each model here covers several matters."""

import copy
import os
import shutil

import pytest
import torch
from helpers import ALL_BUT_DRAWS, Forward, assert_compiled, compiled_call, reasons, run_script, wrap
from torch import nn

import torch_modcache as modcache

INDUCTOR = pytest.param("inductor", marks=pytest.mark.inductor)
both = pytest.mark.parametrize("backend", ["native", INDUCTOR])


START = """
import helpers
spawned = []
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork", "os.posix_spawn") and spawned.append(event))
model, x = helpers.mlp(), torch.randn(3, 8)
for weight in model.parameters():
    weight.view(-1)[:2] = torch.frombuffer(bytearray(b"MAR?" * 2), dtype=torch.float32)
fast = modcache.wrap(model, backend=os.environ["BACKEND"], background=False, strict=True)
fast(x), fast(x)
loaded = [name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules]
finish(fast, model, x, spawned=spawned, loaded=loaded)
"""


@pytest.mark.slow
@both
def test_warm_start_from_a_moved_folder_needs_no_compiler(tmp_path, cache, monkeypatch, backend):
    monkeypatch.setenv("BACKEND", backend)
    cold = run_script(tmp_path / "start.py", START)
    assert (cold["traces"], cold["compiles"], cold["compiled_calls"]) == (1, 1, 3)
    assert bool(cold["spawned"]) == (backend == "inductor")
    assert not any(b"MAR?MAR?" in path.read_bytes() for path in cache.glob("*-*"))
    assert not any(os.access(path, os.X_OK) for path in cache.glob("*-*"))  # so a noexec mount changes nothing

    moved = shutil.move(cache, tmp_path / "moved")
    warm = run_script(
        tmp_path / "start.py", START, {"TORCH_MODCACHE_DIR": str(moved), "PATH": str(tmp_path)}, server=None
    )
    assert (warm["traces"], warm["compiles"], warm["compiled_calls"]) == (0, 0, 3)
    assert {(subgraph["backend"], subgraph["origin"]) for subgraph in warm["subgraphs"]} == {(backend, "disk")}
    assert warm["spawned"] == warm["loaded"] == [] and warm["stderr"] == ""


def lookup_and_reduce(self, ids, divisors):
    rows = self.table(ids)
    return rows.sin().sum(), rows.square().mean(0), ids // divisors


@pytest.mark.parametrize("backend", ["native", INDUCTOR, pytest.param("compile", marks=pytest.mark.inductor)])
def test_any_thread_count_is_right_and_bad_values_raise(backend):
    fast = wrap(model := Forward(lookup_and_reduce, table=nn.Embedding(50, 64).double()), backend=backend, strict=True)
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
    compiled_call(fast, ids, divisors, backend=backend)


def awkward(self, x):
    features = self.features(x).flatten(2)
    total = torch.zeros(4)
    total += features.mean((0, 2))
    x.mul_(2)
    ranks = features.sum(2).kthvalue(2).values  # an operator that generated code calls through the dispatcher
    return total, features[:, 0], features, x.clone(), ranks, torch.ones(2), x * 1, x * 1, features * 1, x.shape[0]


@both
def test_dynamic_sizes_mutation_and_fresh_outputs(backend):
    features = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    plain = Forward(awkward, features=features)
    fast = wrap(copy.deepcopy(plain), backend=backend, dynamic=True, strict=True)
    for batch, side in [(2, 8), (3, 9), (3, 9), (20, 12), (5, 64)]:
        ours = torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)
        theirs = ours.clone()
        result = fast(ours)
        torch.testing.assert_close((result, ours, fast.state_dict()), (plain(theirs), theirs, plain.state_dict()))
        fresh = [result[position] for position in (0, 2, 3, 5, 6, 7, 8)]
        assert len({tensor.data_ptr() for tensor in [*fresh, ours]}) == 8
        for tensor in fresh:
            tensor.add_(1)
    assert (modcache.report(fast).traces, modcache.report(fast).compiled_calls) == (1, 4)
    assert_compiled(fast, backend=backend)


@both
def test_autocast_and_random_draws(backend):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.GELU(), nn.Linear(8, 2))
    fast, x = wrap(model, backend=backend, strict=True), torch.randn(8, 5).t()
    with torch.autocast("cpu", dtype=torch.bfloat16), torch.inference_mode():
        modcache.warmup(fast, x)
        torch.manual_seed(1)
        result = compiled_call(fast, x, share=ALL_BUT_DRAWS, backend=backend)
        torch.manual_seed(1)
        torch.testing.assert_close(result, model(x), rtol=2e-2, atol=1e-2)


@both
def test_values_far_from_those_of_the_warm_up(backend):
    def forward(self, x, mask, image):
        spreads = x.var(), x.std(1), torch.var_mean(x, 0)
        return *spreads, self.count(mask), self.learned(mask), self.learned(image), x.bfloat16().std(1)

    count, learned = (nn.Conv2d(32, 32, 3, padding=1, bias=False) for _ in range(2))
    nn.init.ones_(count.weight)
    fast = modcache.wrap(model := Forward(forward, count=count, learned=learned), backend=backend)
    x, mask = torch.randn(8, 1000), torch.ones(1, 32, 48, 48).contiguous(memory_format=torch.channels_last)
    modcache.warmup(fast, x, mask, image := torch.randn_like(mask))
    mask[..., 9:14, 21:27], image[..., 30, 30] = 0, 1e6
    for extreme in (x + 1e6, x * 1e18, x * 1e-25):
        actual, expected = compiled_call(fast, extreme, mask, image), model(extreme, mask, image)
        wide = extreme.double()
        exact = [wide.var().float(), wide.std(1), [part.float() for part in torch.var_mean(wide, 0)]]
        # A program has torch's own kernels for these, which are a little off at a large mean.
        spreads = exact if backend == "inductor" else expected[:3]
        torch.testing.assert_close(actual[:3], spreads, rtol=1e-5, atol=1e-44, check_dtype=False)
        torch.testing.assert_close(actual[6], expected[6], rtol=1e-2, atol=0)
    assert torch.equal(actual[3], expected[3]) and torch.equal(actual[4] == 0, expected[4] == 0)
    actual[5][..., 29:32, 29:32] = expected[5][..., 29:32, 29:32] = 0  # these do see the large value
    torch.testing.assert_close(actual[5], expected[5], rtol=1e-3, atol=1e-4)
    assert not reasons(fast, "rebuilt")
