"""Real GPU faults. These skip without a GPU."""

import pytest
import torch
from helpers import check, compiled_call, placed, run_script, stack, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("backend", ["inductor", "compile", "torchscript"])
def test_each_back_end(backend):
    fast = wrap(model := stack().cuda(), backend=backend, strict=True)
    for batch in (2, 3, 9):
        check(fast, model, torch.randn(batch, 8, device="cuda"))
    assert {subgraph.backend for subgraph in modcache.report(fast).subgraphs} == {backend}


@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
def test_split_over_gpu_and_cpu(home):
    model, inputs = load_example(None)
    model, ids = model.to(home), inputs["input_ids"].to(home)
    fast = wrap(model, devices=["cuda:0", "cpu"], placement={"layers.[23]": "cpu"}, backend="auto", strict=True)
    modcache.warmup(fast, ids)
    torch.testing.assert_close(compiled_call(fast, ids), model(ids), rtol=1e-3, atol=1e-3)
    assert placed(fast) == ["cuda:0"] * 3 + ["cpu"] * 2 + ["cuda:0"] * 2


def test_real_out_of_memory_and_return():
    model, x = nn.Sequential(nn.Linear(64, 2**16), nn.ReLU(), nn.Linear(2**16, 4)), torch.randn(2048, 64)
    modcache.warmup(fast := wrap(model, devices=["cuda:0", "cpu"], backend={"cpu": "eager"}), x)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**25 / torch.cuda.get_device_properties(0).total_memory)
    try:
        torch.testing.assert_close(compiled_call(fast, x), model(x), rtol=1e-3, atol=1e-3)
        assert placed(fast) == ["cpu"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    modcache.wait(fast)
    torch.testing.assert_close(compiled_call(fast, x), model(x), rtol=1e-3, atol=1e-3)
    assert placed(fast) == ["cuda:0"]


LOST_CONTEXT = """
model, ids = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 2)), torch.tensor([1, 2])
fast = modcache.wrap(model, devices=["cuda:0", "cpu"], backend="eager")
fast(ids), fast(ids)
try:
    fast(torch.tensor([1, 10**6]))
except IndexError:
    finish(fast, model, ids)
"""


def test_bad_index_kills_the_context_and_still_raises(tmp_path):
    report = run_script(tmp_path / "lost.py", LOST_CONTEXT)
    assert [subgraph["device"] for subgraph in report["subgraphs"]] == ["cpu"]
