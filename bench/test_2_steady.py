"""Steady speed, with the peers taking turns in one process."""

import functools
import statistics

import pytest
import torch
from figures import FIGURES, MODELS

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example
from torch_modcache.demo.timing import take_turns

SECONDS = 20


@functools.cache
def samples(name):
    model, inputs = load_example(*MODELS[name])
    torch.compiler.reset()
    peers = {"eager": model, "torch.compile": torch.compile(model), "modcache": modcache.wrap(model, strict=True)}
    modcache.warmup(peers["modcache"], **inputs)
    for peer in peers.values():
        torch.testing.assert_close(peer(**inputs)[0], model(**inputs)[0], rtol=1e-3, atol=1e-3)
    times = take_turns({label: functools.partial(peer, **inputs) for label, peer in peers.items()}, SECONDS)
    report = modcache.report(peers["modcache"])
    assert report.eager_calls == 0 and {subgraph.backend for subgraph in report.subgraphs} == {"inductor"}

    row = {f"{label} (ms)": statistics.median(times[label]) * 1e3 for label in peers}
    for label in ("eager", "torch.compile"):
        row[f"vs {label}"] = statistics.median(a / b for a, b in zip(times[label], times["modcache"], strict=True))
    FIGURES["Steady speed"][name] = row
    return times


@pytest.mark.parametrize("peer", ["eager", "torch.compile", "modcache"])
@pytest.mark.parametrize("model", MODELS)
def test_steady(record, model, peer):
    assert record(f"steady, {model}", samples(model)[peer]) > 0
