"""Losing a device costs speed, not the request, and the speed comes back."""

import copy
import random
import threading
import time

import pytest
import torch
from helpers import Forward, check, compiled_call, counts, mlp, placed, reasons, stack, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends.eager import EagerBackend
from torch_modcache.devices import device as device_module
from torch_modcache.devices import health
from torch_modcache.testing import SimulatedDevice

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def call_until(fast, devices, model):
    """Keeps calling, as a server would, until the subgraphs have moved by themselves."""
    deadline = time.monotonic() + 30
    while placed(fast) != devices:
        torch.testing.assert_close(compiled_call(fast, X), model(X))
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("oom", "out of memory"), ("lost", "lost"), ("hang", "not answering")])
def test_round_trips_move_only_the_affected_and_compile_once(npu, fault, cause, caplog):
    model = stack()
    check(fast := wrap(model, placement={"[12]": "npu-a"}), model, X)
    split = ["cpu", "npu-a", "npu-a", "cpu", "cpu", "cpu"]
    work = counts(fast)
    for _ in range(2):
        assert placed(fast) == split
        npu.fail(fault)
        torch.testing.assert_close(compiled_call(fast, X), model(X))
        assert placed(fast) == ["cpu"] * 6
        assert [subgraph.preferred_device for subgraph in modcache.report(fast).subgraphs] == split
        model[1].up.weight.data.mul_(2)
        npu.recover()
        call_until(fast, split, model)
        runs = npu.runs
        check(fast, model, X)
        assert npu.runs == runs + 4
    assert counts(fast) == work
    assert any(reason.startswith(f"npu-a to cpu: {cause}") for reason in reasons(fast, "move"))
    assert "cpu to npu-a: npu-a is back" in reasons(fast, "move") and f"npu-a to cpu: {cause}" in caplog.text


def test_call_that_meets_a_fault_does_not_wait_for_a_compiler(npu, cache):
    gate = threading.Event()

    class Slow(EagerBackend):
        name = "slow"

        def compile(self, *args):
            assert gate.wait(60)
            return super().compile(*args)

    modcache.register_backend(Slow())
    check(fast := wrap(model := mlp(), devices=["npu-a", "cpu"], backend={"npu-a": "eager", "cpu": "slow"}), model, X)
    npu.fail()
    torch.testing.assert_close(fast(X), model(X))
    assert [(part.device, part.origin) for part in modcache.report(fast).subgraphs] == [("cpu", "pending")]
    assert modcache.report(fast).compiled_calls == 1
    gate.set()
    modcache.wait(fast)
    assert [(part.backend, part.origin) for part in modcache.report(fast).subgraphs] == [("slow", "compiled")]
    assert len(list(cache.glob("code-*"))) == 2


@pytest.mark.parametrize("fault", ["oom", "lost"])
def test_fault_in_the_second_of_three_subgraphs_leaves_each_effect_once(npu, fault):
    def part():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))

    plain = nn.Sequential(part(), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), part())
    fast = wrap(copy.deepcopy(plain), placement={"1": "npu-a"})
    for step, event in enumerate([None, None, lambda: npu.fail(fault), None, npu.recover, None]):
        if event:
            event()
            modcache.wait(fast)
        outcomes = [
            (torch.manual_seed(step), module(X), module.state_dict(), torch.rand(1))[1:] for module in (fast, plain)
        ]
        torch.testing.assert_close(*outcomes)
        assert ("npu-a" in placed(fast)) == (step not in (2, 3))
    assert modcache.report(fast).compiled_calls == 5


def test_out_of_memory_moves_only_the_subgraph_that_met_it():
    class Tight(SimulatedDevice):
        def wrap(self, function):
            def run(arguments):
                if any(argument.numel() > 500 for argument in arguments):
                    raise torch.OutOfMemoryError("no room")
                return function(arguments)

            return run

        def probe(self, needed_bytes):
            if needed_bytes > 2000:
                raise torch.OutOfMemoryError("no room")

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 100))
    with Tight("tight"):
        check(fast := wrap(model, devices=["tight", "cpu"], placement={"1": "cpu"}), model, X, share=0.1)
        modcache.wait(fast)
        assert placed(fast) == ["tight", "cpu", "cpu"]
        check(fast, model, X)


def test_disable_and_enable(npu):
    check(fast := wrap(model := stack(), devices=["npu-a", "cpu"]), model, X)
    modcache.disable("npu-a")
    runs = npu.runs
    torch.testing.assert_close(fast(X), model(X))
    modcache.wait(fast)  # a move waits only briefly for its code
    check(fast, model, X)
    assert npu.runs == runs and set(placed(fast)) == {"cpu"} and "npu-a to cpu: disabled" in reasons(fast, "move")
    modcache.enable("npu-a")
    compiled_call(fast, X)
    assert npu.runs == runs + 6


@pytest.mark.slow
def test_dynamic_sizes_follow_a_move(npu):
    fast = wrap(model := stack(), devices=["npu-a", "cpu"])
    for size in (2, 3, 4):
        check(fast, model, torch.randn(size, 8))
    npu.fail()
    for size in (3, 4, 9, 2):
        torch.testing.assert_close(fast(x := torch.randn(size, 8)), model(x))
        modcache.wait(fast)
        check(fast, model, x)
        assert set(placed(fast)) == {"cpu"}


def test_no_device_left_gives_each_cause_and_recovers(npu):
    with SimulatedDevice("npu-b") as second:
        check(fast := wrap(model := mlp(), devices=["npu-a", "npu-b"]), model, X)
        npu.fail("lost")
        second.fail("oom")
        for _ in range(2):
            with pytest.raises(modcache.NoDeviceError, match="npu-a: lost; npu-b: out of memory"):
                fast(X)
        second.recover()
        modcache.wait(fast)
        check(fast, model, X)
        assert placed(fast) == ["npu-b"]


def test_users_error_raises_and_moves_nothing(npu):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 2))
    check(fast := wrap(model, devices=["npu-a", "cpu"]), model, torch.tensor([1, 2]))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 10]))
    assert placed(fast) == ["npu-a"] and not reasons(fast, "move")


def catches(self, ids):
    try:
        return self.table(ids)
    except IndexError:
        return torch.zeros(1, 8)


def test_error_that_forward_catches_leaves_the_code_in_use():
    check(fast := wrap(model := Forward(catches, table=nn.Embedding(4, 8)), strict=True), model, torch.tensor([1]))
    assert not fast(torch.tensor([9])).any()
    compiled_call(fast, torch.tensor([2]))


def test_device_that_flaps_is_left_alone_for_longer_and_longer(monkeypatch):
    pauses = []
    monkeypatch.setattr(health, "_watch", lambda reference, outage, hold_off: pauses.append(hold_off))
    monkeypatch.setattr(threading.Thread, "start", threading.Thread.run)
    flapping = health.Health(lambda: None)
    for _ in range(12):
        flapping.fail("lost")
        assert not flapping.available
        flapping.recheck()
    assert pauses[:4] == [0.1, 0.2, 0.4, 0.8] and pauses[-1] == health.LONGEST_PAUSE_SECONDS

    later = time.monotonic() + 100
    monkeypatch.setattr(time, "monotonic", lambda: later)
    flapping.fail("lost")
    assert pauses[-1] == 0.1


@pytest.mark.slow
def test_slow_work_on_a_device_that_answers_is_waited_for(npu):
    done = threading.Event()
    threading.Timer(device_module.PROBE_LIMIT_SECONDS + 0.2, done.set).start()
    npu.await_work(done.wait)
    assert done.is_set()


@pytest.mark.slow
def test_four_threads_through_many_faults(npu, monkeypatch):
    monkeypatch.setattr(health, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(health, "LONGEST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr(device_module, "PROBE_LIMIT_SECONDS", 0.02)
    check(fast := wrap(model := stack(), devices=["npu-a", "cpu"]), model, X)
    expected, right, done = model(X), [], threading.Event()

    @torch.no_grad()
    def call():
        while not done.is_set():
            right.append(torch.allclose(fast(X), expected))

    threads = [threading.Thread(target=call) for _ in range(4)]
    for thread in threads:
        thread.start()
    rng = random.Random(0)
    for _ in range(30):
        npu.fail(rng.choice(["oom", "lost", "hang"]))
        time.sleep(rng.random() / 20)
        npu.recover()
        time.sleep(rng.random() / 20)
    alive = [thread.is_alive() for thread in threads]
    done.set()
    for thread in threads:
        thread.join()
    assert all(alive) and all(right) and any("is back" in reason for reason in reasons(fast, "move"))


def test_a_probe_from_the_outage_does_not_speak_for_the_recovered_device(npu, monkeypatch):
    begun, recovered = threading.Event(), threading.Event()

    def probe(needed_bytes):
        if not begun.is_set():
            begun.set()
            recovered.wait()
            raise RuntimeError("lost")

    monkeypatch.setattr(npu, "probe", probe)
    threading.Thread(target=npu.diagnose).start()
    begun.wait()
    threading.Timer(0.05, recovered.set).start()
    assert npu.diagnose() is None
