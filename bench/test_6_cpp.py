"""The C++ loader beside Python's, on the same packed files."""

import statistics
import subprocess
import sys
import time

import pytest
import torch
from cpp_driver import Driver, programs
from figures import FIGURES, MODELS

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example
from torch_modcache.demo.timing import seconds
from torch_modcache.encryption import container

ROUNDS, TURNS, CALLS = 5, 12, 5
PYTHON_START = """
import sys, torch, torch_modcache
run = torch_modcache.load(sys.argv[1], sys.argv[2])
ids = torch.ones(1, int(sys.argv[3]), dtype=torch.int64)
print(run(input_ids=ids, attention_mask=ids.clone())[1].sum(), flush=True)
"""


def packed(name, folder):
    model, inputs = load_example(*MODELS[name])
    modcache.warmup(fast := modcache.wrap(model, strict=True), **inputs)
    modcache.pack(fast, folder / "model.enc", modcache.generate_key()).save(folder / "key")
    programs()
    return model(**inputs), inputs, folder / "model.enc", folder / "key"


@pytest.mark.parametrize("name", ["BERT-base", "ResNet-50"])
def test_decryption_and_steady_speed(record, tmp_path, name):
    expected, inputs, path, key = packed(name, tmp_path)

    def decrypt():
        with container.opening(path, key) as opened:
            return opened.decrypt()

    with Driver() as driver:
        # All of C++'s load is counted, against Python's decryption alone.
        loads = [(seconds(decrypt), driver.load(path, key)["seconds"]) for _ in range(2 * ROUNDS)]
        run, calls = modcache.load(path, key), []
        for _ in range(TURNS):
            python = [seconds(lambda: run(**inputs)) for _ in range(CALLS)]
            replies = [driver.run(**inputs) for _ in range(CALLS)]
            calls.append((statistics.median(python), statistics.median(reply["seconds"] for reply in replies)))
    torch.testing.assert_close(replies[0]["outputs"], dict(expected), rtol=1e-3, atol=1e-3)
    assert {backend for _, backend, _ in replies[0]["subgraphs"]} == {"native"}
    record(f"C++, {name}", [ours for _, ours in calls])
    for title, pairs in (("decryption", loads), ("steady speed", calls)):
        note(f"{name}, {title}", pairs)


def test_from_process_start_to_the_first_result(record, tmp_path):
    _, inputs, path, key = packed("BERT-base", tmp_path)
    command = [sys.executable, "-c", PYTHON_START, path, key, str(MODELS["BERT-base"][1])]
    pairs = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            python = time.perf_counter() - start
        start = time.perf_counter()
        with Driver() as driver:
            driver.load(path, key)
            driver.run(**inputs)
            pairs.append((python, time.perf_counter() - start))
    record("C++, start", [ours for _, ours in pairs])
    note("BERT-base, process start to first result", pairs)


def note(row, pairs):
    python, cpp = (statistics.median(side) * 1e3 for side in zip(*pairs, strict=True))
    ratio = statistics.median(theirs / ours for theirs, ours in pairs)
    FIGURES["C++"][row] = {"Python (ms)": python, "C++ (ms)": cpp, "vs Python": ratio}
