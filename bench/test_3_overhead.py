"""What a call costs besides its compiled code, and what the wrapper costs in memory."""

import statistics
import time

import pytest
import torch
from figures import FIGURES, MODELS, private_megabytes
from torch import nn

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example
from torch_modcache.demo.timing import seconds
from torch_modcache.wrapper.module import engine_of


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
def test_guards_and_dispatch(record, name):
    model, inputs = example(name)
    fast = warmed_up(model, inputs)
    inside, results = [], {}

    def timed(position, function):
        def run(arguments):
            start = time.perf_counter()
            result = function(arguments)
            inside.append(time.perf_counter() - start)
            results.setdefault(position, result)
            return result

        return run

    legs = engine_of(fast).context.last_used[""][1].itinerary.legs
    legs[:] = [leg._replace(function=timed(position, leg.function)) for position, leg in enumerate(legs)]
    in_real_calls = []
    for _ in range(40 if name in MODELS else 5000):
        inside.clear()
        in_real_calls.append(seconds(lambda: fast(**inputs)) - sum(inside))

    legs[:] = [leg._replace(function=lambda _, result=results[n]: result) for n, leg in enumerate(legs)]
    alone = record("guards and dispatch", [seconds(lambda: fast(**inputs)) for _ in range(5000)])
    assert modcache.report(fast).eager_calls == 0
    FIGURES["Guards and dispatch"][name] = {
        "code stubbed out (µs)": alone * 1e6,
        "within real calls (µs)": statistics.median(in_real_calls) * 1e6,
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
