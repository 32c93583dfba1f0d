"""Steady speed, with the peers taking turns in one process."""

import copy
import functools
import statistics

import peers
import pytest
import torch
from figures import FIGURES, MODELS, device, finished, load, steady
from torch.utils.flop_counter import FlopCounterMode

import torch_modcache as modcache
from torch_modcache.demo.timing import seconds

SECONDS = 12


@functools.cache
def peak():
    """Operations in a second: the best of torch's large product and our kernel on a layer that stays in cache."""
    square, layer = torch.randn(2048, 2048, device=device()), torch.nn.Linear(768, 3072).to(device())
    modcache.warmup(fast := modcache.wrap(layer), x := torch.randn(192, 768, device=device()))
    work = {(lambda: square @ square): 2 * 2048**3, (lambda: fast(x)): 2 * 192 * 768 * 3072}
    return max(count / seconds(finished(run)) for run, count in work.items() for _ in range(20))


def timed(title, name, ways, inputs, ours):
    expected = ways["eager"](**inputs)[0]
    for way in ways.values():
        torch.testing.assert_close(way(**inputs)[0], expected, rtol=1e-3, atol=1e-3)
    times = steady(title, name, {label: functools.partial(way, **inputs) for label, way in ways.items()}, SECONDS, ours)
    assert modcache.report(ways[ours]).eager_calls == 0
    return times[ours]


def wrapped(model, inputs, **options):
    modcache.warmup(fast := modcache.wrap(model, strict=True, **options), **inputs)
    torch.compiler.reset()
    return fast


@pytest.mark.parametrize("name", MODELS)
def test_live_weights(record, name):
    model, inputs = load(name)
    theirs = copy.deepcopy(model)  # torch.compile leaves marks on a model, which would cost us a new plan
    ways = {"eager": model, "modcache": wrapped(model, inputs), "torch.compile": torch.compile(theirs)}
    if device() != "cpu":
        ways["reduce-overhead"] = torch.compile(theirs, mode="reduce-overhead")
    record(f"steady, {name}", timed("Steady speed", name, ways, inputs, "modcache"))


@pytest.mark.parametrize("name", MODELS)
def test_frozen(record, caches, name):
    model, inputs = load(name)
    ways = {
        "eager": model,
        "modcache": wrapped(model, inputs, freeze=True),
        "torch.compile": peers.compile_frozen(copy.deepcopy(model)),
        "AOTInductor": peers.load_package(peers.exported("AOTInductor", name, caches)),
    }
    if device() == "cpu":
        ways["ONNX Runtime"] = peers.load_onnx(peers.exported("ONNX Runtime", name, caches))
    samples = timed("Steady speed, frozen", name, ways, inputs, "modcache")
    record(f"frozen, {name}", samples)

    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    FIGURES[f"Share of the peak of {peak() / 1e9:.0f} GFLOP/s, frozen"][name] = {
        "GFLOP": counter.get_total_flops() / 1e9,
        "share": counter.get_total_flops() / statistics.median(samples) / peak(),
        **{f"{backend} (ms)": time * 1e3 for backend, time in modcache.report(ways["modcache"]).timings.items()},
    }
