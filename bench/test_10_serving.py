"""What the sealed process adds to a call over a Unix socket, and how it bears many clients."""

import contextlib
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from figures import FIGURES, load, steady

import torch_modcache as modcache

CLIENTS, CALLS = 8, 10_000


@pytest.fixture(scope="module")
def packed(caches):
    model, inputs = load("MiniLM-L6")
    modcache.warmup(fast := modcache.wrap(model, strict=True), **inputs)
    (key := modcache.generate_key()).save(caches / "served.key")
    modcache.pack(fast, caches / "served.enc", key)
    return caches / "served.enc", caches / "served.key", inputs


@contextlib.contextmanager
def served(path, key):
    address = f"unix:{path.with_suffix('.socket')}"
    command = [sys.executable, "-m", "torch_modcache", "serve", path, "--key-file", key, "--listen", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()  # once it listens
            yield process, address
        finally:
            process.terminate()


def resident_megabytes(process):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3


def test_added_time(record, packed):
    path, key, inputs = packed
    with served(path, key) as (_, address):
        ways = {"in process": modcache.load(path, key), "modcache": modcache.connect(address)}

        def ten_calls(run):  # in a row, since each process's idle threads spin for a while after its last call
            return lambda: [run(**inputs) for _ in range(10)]

        times = steady("Ten served calls", "MiniLM-L6", {name: ten_calls(run) for name, run in ways.items()}, 12)
    added = [(ours - theirs) / 10 for ours, theirs in zip(times["modcache"], times["in process"], strict=True)]
    record("a served call", [seconds / 10 for seconds in times["modcache"]])
    FIGURES["Ten served calls"]["MiniLM-L6"]["added to a call (ms)"] = statistics.median(added) * 1e3


def test_many_clients(record, packed):
    path, key, inputs = packed
    local = modcache.load(path, key)

    def client(number, calls):
        own = {**inputs, "input_ids": inputs["input_ids"] + number}  # so that a swapped answer shows
        run, expected = modcache.connect(address), local(**own)["last_hidden_state"]
        return sum(torch.allclose(run(**own)["last_hidden_state"], expected, atol=1e-4) for _ in range(calls))

    with served(path, key) as (process, address), ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS), [50] * CLIENTS))
        before, start = resident_megabytes(process), time.perf_counter()
        right = sum(pool.map(client, range(CLIENTS), [CALLS // CLIENTS] * CLIENTS))
        seconds, grown = time.perf_counter() - start, resident_megabytes(process) - before
    record("many clients", [seconds])
    FIGURES["Eight clients"]["MiniLM-L6"] = {"right": right, "calls a second": CALLS / seconds, "growth (MB)": grown}
    assert right == CALLS
