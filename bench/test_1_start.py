"""Start-up. The cold starts fill the caches that the later benchmarks use."""

import functools
import shutil
import statistics

import pytest
from figures import FIGURES, MODELS, run_script

WARM_ROUNDS = 3
PEERS = ("eager", "torch.compile", "modcache")


def start(model, peer, folder):
    caches = {"TORCH_MODCACHE_DIR": str(folder / "modcache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    return run_script("start.py", model, peer, **caches, TMPDIR=str(folder))


@functools.cache
def starts(model, shared):
    folder = shared / model
    folder.mkdir()
    cold = {peer: start(model, peer, folder) for peer in PEERS[1:]}
    rounds = [{peer: start(model, peer, folder) for peer in PEERS} for _ in range(WARM_ROUNDS)]
    assert all(turn["modcache"]["second_compiled"] and not turn["modcache"]["work"] for turn in rounds)
    for name in ("modcache", "inductor"):
        shutil.copytree(folder / name, shared / name, dirs_exist_ok=True)
    shutil.rmtree(folder)

    warm = {peer: [turn[peer]["first"] for turn in rounds] for peer in PEERS}
    eager, theirs, ours = (statistics.median(warm[peer]) for peer in PEERS)
    FIGURES["Warm start"][model] = {
        "eager (ms)": eager * 1e3,
        "modcache (ms)": ours * 1e3,
        "2 x eager + 50 (ms)": eager * 2e3 + 50,
        "torch.compile (s)": theirs,
        "vs torch.compile": theirs / ours,
    }
    FIGURES["Empty cache"][model] = {
        "first result (s)": cold["modcache"]["first"],
        "all compiled (s)": cold["modcache"]["ready"],
        "torch.compile (s)": cold["torch.compile"]["first"],
        "vs torch.compile": cold["torch.compile"]["first"] / cold["modcache"]["first"],
    }
    return {"warm": warm, "cold": {peer: [result["first"]] for peer, result in cold.items()}}


@pytest.mark.parametrize(("cache", "peer"), [("cold", peer) for peer in PEERS[1:]] + [("warm", peer) for peer in PEERS])
@pytest.mark.parametrize("model", MODELS)
def test_first_result(record, caches, model, cache, peer):
    assert record(f"{cache} start, {model}", starts(model, caches)[cache][peer]) > 0
