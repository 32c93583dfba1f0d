"""What a call costs besides its compiled code, how calls scale over threads, and what wrappers cost in memory."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from figures import FIGURES, MODELS, private_megabytes
from stopwatch import Stopwatch
from torch import nn

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example
from torch_modcache.demo.timing import seconds


def example(name):
    if name in MODELS:
        return load_example(*MODELS[name])
    layers = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*layers).eval(), {"input": torch.randn(1, 64)}


def warmed_up(model, inputs):
    fast = modcache.wrap(model, strict=True)
    modcache.warmup(fast, **inputs)
    fast(**inputs)
    return fast


@pytest.mark.parametrize("name", ["three-layer MLP", "BERT-base"])
def test_guards_and_dispatch(record, monkeypatch, name):
    model, inputs = example(name)
    fast, plan, samples = warmed_up(model, inputs), Stopwatch(monkeypatch), []
    for _ in range(40 if name in MODELS else 5000):
        plan.seconds = 0.0
        samples.append(seconds(lambda: fast(**inputs)) - plan.seconds)
    assert modcache.report(fast).eager_calls == 0
    FIGURES["Guards and dispatch"][name] = {
        "besides the native call (µs)": record("guards and dispatch", samples) * 1e6
    }


@pytest.mark.parametrize(("name", "calls"), [("three-layer MLP", 100_000), ("BERT-base", 100)])
def test_memory(record, name, calls):
    model, inputs = example(name)
    model(**inputs)
    plain = private_megabytes()
    fast = warmed_up(model, inputs)
    wrapped = private_megabytes()
    record("calls in a row", [seconds(lambda: all(fast(**inputs) is not None for _ in range(calls)))])
    assert modcache.report(fast).compiled_calls == calls + 1
    FIGURES["Memory"][name] = {
        "weights (MB)": sum(weight.nbytes for weight in model.parameters()) / 1e6,
        "added by wrap (MB)": wrapped - plain,
        "calls": calls,
        "growth over them (MB)": private_megabytes() - wrapped,
    }


def test_a_thousand_models(record):
    def serve(width):
        fast, x = modcache.wrap(nn.Linear(8, width), background=False, cache=False), torch.ones(8)
        fast(x), fast(x)
        assert modcache.report(fast).compiled_calls == 1

    def usage():
        return private_megabytes(), len(os.listdir("/proc/self/fd"))

    for width in range(1, 301):  # which fills the tables in memory
        serve(width)
    before = usage()
    record("wrap and drop", [seconds(partial(serve, width)) for width in range(301, 1301)])
    growth = (after - earlier for after, earlier in zip(usage(), before, strict=True))
    FIGURES["A thousand models"]["growth"] = dict(zip(("memory (MB)", "descriptors"), growth, strict=True))


@pytest.mark.parametrize("name", ["MiniLM-L6", "ResNet-50", "BERT-base"])
def test_two_threads(record, name):
    """Calls a second from two Python threads over those from one, with one of torch's threads each."""
    model, inputs = example(name)
    fast, threads = warmed_up(model, inputs), torch.get_num_threads()

    @torch.no_grad()
    def calls_a_second(module):
        torch.set_num_threads(1)
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < 1:
            module(**inputs)
            calls += 1
        return calls / elapsed

    gains = {"eager": [], "modcache": []}
    with ThreadPoolExecutor(2) as pool:
        for _ in range(5):
            for label, module in zip(gains, (model, fast), strict=True):
                one, two = (sum(pool.map(calls_a_second, [module] * count)) for count in (1, 2))
                gains[label].append(two / one)
    torch.set_num_threads(threads)
    record("two threads over one", gains["modcache"])
    assert modcache.report(fast).eager_calls == 0
    FIGURES["Two threads over one"][name] = {label: statistics.median(gain) for label, gain in gains.items()}
