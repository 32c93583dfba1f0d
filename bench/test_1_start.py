"""Start-up. The cold starts fill the caches that the later benchmarks use."""

import functools
import shutil
import statistics

import pytest
import torch
from figures import FIGURES, MODELS, device, run_script
from peers import exported

WARM_ROUNDS = 2
COMPILERS = ("torch.compile", "modcache", "modcache, frozen")
PEERS = ("eager", *COMPILERS, "AOTInductor", *["ONNX Runtime"] * (device() == "cpu"))
PEERS += ("precompile",) * hasattr(torch.compiler, "precompile")


@functools.cache
def starts(model, shared):
    folder = shared / model
    folder.mkdir()
    caches = {"TORCH_MODCACHE_DIR": str(folder / "modcache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}

    def start(peer):
        return run_script("start.py", model, peer, "call", exported(peer, model, shared), **caches, TMPDIR=str(folder))

    cold = {peer: start(peer) for peer in COMPILERS}
    rounds = [{peer: start(peer) for peer in PEERS} for _ in range(WARM_ROUNDS)]
    assert all(turn[peer]["second_compiled"] and not turn[peer]["work"] for turn in rounds for peer in COMPILERS[1:])
    for name in ("modcache", "inductor"):
        shutil.copytree(folder / name, shared / name, dirs_exist_ok=True)
    shutil.rmtree(folder)

    warm = {peer: [turn[peer]["first"] for turn in rounds] for peer in PEERS}
    times = {peer: statistics.median(warm[peer]) for peer in PEERS}
    FIGURES["Warm start"][model] = {
        **{f"{peer} (ms)": times[peer] * 1e3 for peer in PEERS},
        "vs torch.compile": times["torch.compile"] / times["modcache"],
        "vs torch.compile, when frozen": times["torch.compile"] / times["modcache, frozen"],
    }
    compiled = statistics.median(turn["modcache"]["second"] for turn in rounds)
    FIGURES["Warm start, to the first compiled result"][model] = {
        "modcache (ms)": compiled * 1e3,
        "vs torch.compile": times["torch.compile"] / compiled,
    }
    theirs = cold["torch.compile"]["first"]
    FIGURES["Empty cache"][model] = {
        "first result (s)": cold["modcache"]["first"],
        "all compiled (s)": cold["modcache"]["ready"],
        "torch.compile (s)": theirs,
        "vs torch.compile, first result": theirs / cold["modcache"]["first"],
        "vs torch.compile, all compiled": theirs / cold["modcache"]["ready"],
    }
    return warm


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("model", MODELS)
def test_first_result(record, caches, model, peer):
    assert record(f"warm start, {model}", starts(model, caches)[peer]) > 0


def test_depth(record, tmp_path):
    shallow, deep = (
        run_script("depth.py", layers, TORCH_MODCACHE_DIR=str(tmp_path / str(layers))) for layers in (12, 120)
    )
    record("120 layers", [deep])
    FIGURES["Depth, to fully compiled"]["BERT, 128 wide"] = {
        "12 layers (s)": shallow,
        "120 layers (s)": deep,
        "ratio": deep / shallow,
    }


@pytest.mark.parametrize("name", ["MiniLM-L6"])
def test_mixed_requests_on_an_empty_cache(record, tmp_path, name):
    times = run_script("mixed_requests.py", name, TORCH_MODCACHE_DIR=str(tmp_path))
    record("mixed requests", times["modcache"])
    pairs = list(zip(times["modcache"], times["eager"], strict=True))
    FIGURES["200 mixed requests on an empty cache"][name] = {
        "longest delay over eager (ms)": max(ours - eager for ours, eager in pairs) * 1e3,
        "over 3x eager + 250 ms": sum(ours > 3 * eager + 0.25 for ours, eager in pairs),
        "compiled calls": times["compiled"],
    }
