"""Inside a server with several threads."""

import concurrent.futures
import linecache
import sys
import threading
import time

import plugins
import pytest
import torch
from helpers import Forward, check, compiled_call, fail_after, mlp, placed, stack, wrap

import torch_modcache as modcache
from torch_modcache.compiler import builds
from torch_modcache.native.library import library

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def in_a_thread(function, *args):
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(torch.no_grad()(function)(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@pytest.fixture
def held():
    modcache.register_backend(backend := plugins.Held())
    yield backend
    backend.let_go.set()


@pytest.mark.slow
def test_two_threads_are_inside_one_native_call_while_a_third_runs_python():
    model = Forward(lambda m, x: m.layer(m.layer(x).tanh()), layer=torch.nn.Linear(1024, 1024))
    x = torch.randn(1024, 1024)
    modcache.warmup(fast := wrap(model, strict=True), x)
    expected, stop = model(x), threading.Event()

    def serve():
        while not stop.is_set():
            torch.testing.assert_close(fast(x)[:2], expected[:2], rtol=1e-4, atol=1e-4)

    def in_native_code(frame):
        return "modcache_run(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)

    # No thread is then made to give the GIL up, so one that is seen in the call has let go of it there.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    servers = [in_a_thread(serve) for _ in range(2)]
    try:
        deadline = time.monotonic() + 30
        while sum(map(in_native_code, sys._current_frames().values())) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.001)
    finally:
        stop.set()
        sys.setswitchinterval(interval)
    for server in servers:
        server.result(60)
    assert modcache.report(fast).eager_calls == 0


def test_a_whole_plan_is_one_native_call(monkeypatch):
    modcache.warmup(fast := wrap(model := stack(), freeze=True), X)
    compiled_call(fast, X)
    runs, run = [], library().c.modcache_run
    monkeypatch.setattr(library().c, "modcache_run", lambda *args: runs.append(1) or run(*args))
    torch.testing.assert_close(compiled_call(fast, X), model(X))
    assert len(runs) == 1 and len(modcache.report(fast).subgraphs) == 6


def test_threads_get_their_own_results_from_one_plan():
    modcache.warmup(fast := wrap(model := stack(width=64), freeze=True, dynamic=True), torch.randn(4, 64))

    def serve(rows):
        for x in torch.randn(50, rows, 64):
            torch.testing.assert_close(fast(x), model(x))

    for server in [in_a_thread(serve, rows) for rows in (2, 3, 50, 50)]:
        server.result(120)
    assert modcache.report(fast).eager_calls == 0


def test_a_device_is_lost_between_two_programs_of_a_call(npu):
    modcache.warmup(fast := wrap(model := stack(), devices=["npu-a", "cpu"], freeze=True), X)
    runs = npu.runs
    fail_after(npu, 2)
    torch.testing.assert_close(fast(X), model(X))
    assert npu.runs == runs + 2 and modcache.report(fast).eager_calls == 0
    modcache.wait(fast)
    check(fast, model, X)
    assert set(placed(fast)) == {"cpu"}


def test_failover_does_not_wait_for_another_wrappers_compile(held, npu):
    check(fast := wrap(model := stack(), devices=["npu-a", "cpu"]), model, X)
    compiling = in_a_thread(wrap(mlp(), backend="held"), X)
    assert held.entered.wait(60)
    npu.fail()
    torch.testing.assert_close(in_a_thread(fast, X).result(30), model(X))
    in_a_thread(modcache.wait, fast).result(30)
    assert set(placed(fast)) == {"cpu"} and not compiling.done()
    held.let_go.set()
    assert compiling.result(60).shape == (3, 4)


def test_a_wrapper_serves_and_reports_while_it_compiles_another_plan(held):
    held.let_go.set()
    check(fast := wrap(model := mlp(), backend="held"), model, X)
    held.let_go.clear(), held.entered.clear()
    compiling = in_a_thread(fast, X[0])
    assert held.entered.wait(60)
    assert [part.origin for part in in_a_thread(modcache.report, fast).result(30).subgraphs] == ["pending"]
    torch.testing.assert_close(in_a_thread(compiled_call, fast, X).result(30), model(X))
    assert not compiling.done()
    held.let_go.set()
    torch.testing.assert_close(compiling.result(60), model(X[0]))


def test_report_only_reads(npu, monkeypatch):
    check(fast := wrap(model := stack(), devices=["npu-a", "cpu"]), model, X)
    before = modcache.report(fast).to_dict()
    modcache.disable("npu-a")
    with monkeypatch.context() as patch:
        patch.setattr(builds, "start", None)
        assert modcache.report(fast).to_dict() == before
    modcache.wait(fast)
    assert set(placed(fast)) == {"cpu"}


@pytest.mark.slow
def test_report_tells_of_a_build_that_has_ended_since_the_last_call():
    modcache.register_backend(plugins.Isolated())
    (fast := wrap(mlp(), backend="isolated", background=True))(X)
    deadline = time.monotonic() + 90
    while (report := modcache.report(fast)).subgraphs[0].origin == "pending":
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert report.subgraphs[0].origin == "compiled" and modcache.report(fast).compiles == 1
    compiled_call(fast, X)
    assert modcache.report(fast).compiles == 1


def test_many_threads_start_one_wrapper_at_several_sizes():
    fast = wrap(model := stack(), background=True, strict=True)

    def serve(rows):
        for x in torch.randn(20, rows, 8):
            torch.testing.assert_close(fast(x), model(x))

    for server in [in_a_thread(serve, rows) for rows in (2, 3, 3, 5, 5, 7)]:
        server.result(120)
    compiled_call(fast, X)
