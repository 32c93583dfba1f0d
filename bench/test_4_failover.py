"""What a fault costs, how soon a device is back in use, and a long run through many faults."""

import random
import statistics
import threading
import time

import pytest
import torch
from figures import FIGURES, MODELS, private_megabytes

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example
from torch_modcache.demo.timing import seconds
from torch_modcache.devices import DeviceFault, device, find_device, health
from torch_modcache.testing import SimulatedDevice

OPENVINO = "openvino:CPU"
PINS = {"BERT-base": None, "ResNet-50": {"resnet.encoder.stages.3": "cpu"}}
OUTAGE_SECONDS = 2


def is_home(fast):
    return all(
        part.device == part.preferred_device and part.origin != "pending" for part in modcache.report(fast).subgraphs
    )


@pytest.mark.parametrize("name", PINS)
def test_losing_openvino(record, name, monkeypatch):
    model, inputs = load_example(*MODELS[name])
    runtime, lost = find_device(OPENVINO), threading.Event()

    def unless_lost(function):
        def run(*args):
            if lost.is_set():
                raise DeviceFault(runtime, "lost")
            return function(*args)

        return run

    monkeypatch.setattr(runtime, "wrap", unless_lost)
    monkeypatch.setattr(runtime, "probe", unless_lost(runtime.probe))
    monkeypatch.setattr(health, "STEADY_SECONDS", 0)  # these outages are separate, not a flap
    fast = modcache.wrap(model, devices=[OPENVINO, "cpu"], placement=PINS[name], strict=True)
    modcache.warmup(fast, **inputs)

    def call():
        return seconds(lambda: fast(**inputs))

    split = statistics.median(call() for _ in range(20))
    meeting, fallback, returns = [], [], []
    for _ in range(4):
        lost.set()
        meeting.append(call())
        modcache.wait(fast)
        deadline = time.monotonic() + OUTAGE_SECONDS
        while time.monotonic() < deadline:
            fallback.append(call())
        lost.clear()
        start = time.monotonic()
        while not is_home(fast):
            call()
        returns.append(time.monotonic() - start)
        time.sleep(1)
    assert modcache.report(fast).eager_calls == 0
    record("the call that meets a fault", meeting)
    FIGURES["Losing openvino:CPU"][name] = {
        "steady, split (ms)": split * 1e3,
        "steady, cpu (ms)": statistics.median(fallback) * 1e3,
        "first fault (ms)": meeting[0] * 1e3,
        "worst later fault (ms)": max(meeting[1:]) * 1e3,
        "2 x cpu + 50 (ms)": statistics.median(fallback) * 2e3 + 50,
        "slowest return (s)": max(returns),
    }


def test_four_threads_through_many_faults(record, monkeypatch):
    # Without shorter pauses, the device would rightly be left alone for most of the run.
    monkeypatch.setattr(health, "FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr(health, "LONGEST_PAUSE_SECONDS", 0.004)
    monkeypatch.setattr(device, "PROBE_LIMIT_SECONDS", 0.05)
    model, inputs = load_example(None, tokens=4)
    expected = model(**inputs)
    with SimulatedDevice("drill") as drill:
        fast = modcache.wrap(model, devices=["drill", "cpu"], strict=True)
        modcache.warmup(fast, **inputs)
        modcache.disable("drill")
        modcache.wait(fast)
        modcache.enable("drill")
        tally, done = [[0, 0] for _ in range(4)], threading.Event()

        @torch.no_grad()
        def call(own):
            while not done.is_set():
                own[torch.allclose(fast(**inputs), expected, atol=1e-4)] += 1

        def wait_until(condition):
            while not condition():
                assert all(thread.is_alive() for thread in threads), "a call was lost"
                time.sleep(0.002)

        threads = [threading.Thread(target=call, args=[own]) for own in tally]
        for thread in threads:
            thread.start()
        rng, faults, sizes, start = random.Random(0), 0, [], time.perf_counter()
        try:
            while faults < 250 or sum(map(sum, tally)) < 10_000:
                drill.fail(rng.choice(["oom", "lost", "hang"]))
                wait_until(lambda: not is_home(fast))  # so each fault is really met
                drill.recover()
                wait_until(lambda: is_home(fast))
                faults += 1
                if faults == 50:
                    sizes.append(private_megabytes())
            sizes.append(private_megabytes())
        finally:
            done.set()
            for thread in threads:
                thread.join()
    record("calls through faults", [time.perf_counter() - start])
    wrong = sum(own[False] for own in tally)
    assert wrong == 0
    FIGURES["Four threads through faults"]["built-in transformer"] = {
        "calls": sum(map(sum, tally)),
        "faults met": faults,
        "wrong": wrong,
        "growth after the 50th fault (MB)": sizes[1] - sizes[0],
    }
