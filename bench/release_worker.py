"""Times one release's steady calls on request, so that two releases can take turns. It answers each line with JSON."""

import functools
import json
import statistics
import sys
import time

import deployed
import figures
import torch
from language_models import language_model, real_text, token_times
from workloads import training_inputs, training_step

import torch_modcache as modcache

OPTIONS = {"backend": sys.argv[1], "background": False}


def timer_of(function):
    def seconds():
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return seconds


def inference(model, inputs, **options):
    modcache.warmup(fast := modcache.wrap(model, **OPTIONS, **options), **inputs)
    return fast, timer_of(functools.partial(fast, **inputs))


def generation(precision, measure):
    fast = modcache.wrap(language_model("SmolLM2-135M"), **OPTIONS, precision=precision)
    ids = real_text(1, 256)
    for _ in range(3):
        token_times(fast, ids, 6)

    def seconds():
        start, first, *later = token_times(fast, ids, 16 if measure == "decoding" else 1)
        return (later[-1] - first) / len(later) if later else first - start

    return fast, seconds


def training(name):
    model, inputs = figures.load(name)
    step = training_step(fast := modcache.wrap(model.train(), **OPTIONS), training_inputs(inputs))
    for _ in range(3):
        step()
    return fast, timer_of(step)


def workload(kind, name):
    if kind in ("live", "frozen"):
        return inference(*figures.load(name), freeze=kind == "frozen")
    if kind in ("decoding", "prompt"):
        return generation(None if name == "as loaded" else name, kind)
    if kind == "training":
        return training(name)
    precision = None if kind == "float32" else kind
    return inference(deployed.model_of(name), deployed.batch_of(name, 0), freeze=True, precision=precision)


def steady_seconds(fast, seconds):
    for _ in range(5):  # in int4, a token's error can be over the limit, and the plain model then answers
        first = seconds()  # in which the other release's threads go idle
        eager_calls = modcache.report(fast).eager_calls
        median = statistics.median(seconds() for _ in range(3 if first < 0.1 else 1))
        if modcache.report(fast).eager_calls == eager_calls:
            return median
    raise AssertionError("calls keep running eagerly")


torch.set_grad_enabled(False)
for line in sys.stdin:
    if request := json.loads(line):
        fast, seconds = workload(*request)
    print(json.dumps(steady_seconds(fast, seconds)), flush=True)
