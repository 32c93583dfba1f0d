"""Saving and loading, each in a new process. Files are read from the page cache, and written through to the disk."""

import functools
import statistics

import pytest
import torch
from figures import FIGURES, MODELS, run_script

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example

ROUNDS = 3
SIZES = {"1 GiB": 1024, "4 GB": 3840}  # in MiB; the second is ten models of 400 MB
PEERS = ("torch", "tensorizer", "modcache")
ACTIONS = ("save", "load", "load, memory just used")


def median(results, field="seconds"):
    return statistics.median(result[field] for result in results)


@functools.cache
def samples(size, folder):
    results = {action: {peer: [] for peer in PEERS} for action in ACTIONS}
    for _ in range(ROUNDS):
        for peer in PEERS:
            path = folder / f"{peer}.weights"
            results["save"][peer].append(run_script("loading.py", "save", peer, path, SIZES[size]))
            with path.open("rb") as file:
                while file.read(2**24):
                    pass
            for action in ACTIONS[1:]:
                results[action][peer].append(run_script("loading.py", action, peer, path, SIZES[size]))
            path.unlink()
    for action, by_peer in results.items():
        times = {peer: median(by_peer[peer]) for peer in PEERS}
        FIGURES[f"Encrypted {action}"][size] = {
            **{f"{peer} (s)": times[peer] for peer in PEERS},
            "peak above the payload (MiB)": median(by_peer["modcache"], "MiB") - SIZES[size] * (action != "save"),
            **{f"vs {peer}": times[peer] / times["modcache"] for peer in PEERS[:2]},
        }
    return results


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("size", SIZES)
def test_weights(record, caches, size, action, peer):
    assert record(f"{action}, {size}", [one["seconds"] for one in samples(size, caches)[action][peer]]) > 0


def test_packed_model(record, tmp_path):
    model, inputs = load_example(*MODELS["BERT-base"])
    modcache.warmup(fast := modcache.wrap(model, strict=True), **inputs)
    paths = {"modcache": tmp_path / "model.enc", "AOTInductor": tmp_path / "model.pt2"}
    modcache.pack(fast, paths["modcache"], modcache.Key(bytes(32)))
    model.config.return_dict = False  # or the package would need transformers to load
    program = torch.export.export(model, (), inputs)
    torch._inductor.aoti_compile_and_package(program, package_path=str(paths["AOTInductor"]))
    paths["modcache"].read_bytes()
    rounds = [
        {peer: run_script("loading.py", "first_result", peer, path, "BERT-base") for peer, path in paths.items()}
        for _ in range(ROUNDS)
    ]
    ours = record("packed model", [turn["modcache"]["seconds"] for turn in rounds])
    theirs = median(turn["AOTInductor"] for turn in rounds)
    row = {"modcache (s)": ours, "aoti_load_package (s)": theirs, "vs aoti_load_package": theirs / ours}
    FIGURES["From load to the first result"]["BERT-base"] = row
