"""What the sealed process adds to a call over a Unix socket."""

import statistics

import pytest
from callers import served
from figures import FIGURES, load, steady

import torch_modcache as modcache


@pytest.fixture(scope="module")
def packed(caches):
    model, inputs = load("MiniLM-L6")
    modcache.warmup(fast := modcache.wrap(model, strict=True), **inputs)
    (key := modcache.generate_key()).save(caches / "served.key")
    modcache.pack(fast, caches / "served.enc", key)
    return caches / "served.enc", caches / "served.key", inputs


def test_added_time(record, packed):
    path, key, inputs = packed
    with served(path, key, "--listen", f"unix:{path.with_suffix('.socket')}") as (_, address):
        ways = {"in process": modcache.load(path, key), "modcache": modcache.connect(address)}

        def ten_calls(run):  # in a row, since each process's idle threads spin for a while after its last call
            return lambda: [run(**inputs) for _ in range(10)]

        times = steady("Ten served calls", "MiniLM-L6", {name: ten_calls(run) for name, run in ways.items()}, 12)
    added = [(ours - theirs) / 10 for ours, theirs in zip(times["modcache"], times["in process"], strict=True)]
    record("a served call", [seconds / 10 for seconds in times["modcache"]])
    FIGURES["Ten served calls"]["MiniLM-L6"]["added to a call (ms)"] = statistics.median(added) * 1e3
