"""A request never waits long: traces have a time limit or leave its path, and a cache can be all that is used."""

import itertools
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
import transformers
from helpers import (
    WITH_COMPILERS,
    Block,
    Forward,
    check,
    compiled_call,
    counts,
    forget_process_state,
    mlp,
    reasons,
    run_script,
    wrap,
)
from torch import nn

import torch_modcache as modcache
from torch_modcache.capture.time_limit import Watchdog
from torch_modcache.planning import stages, tracing_process
from torch_modcache.session import waiting

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def slow_for_sympy(self, x):
    """With a symbolic size, each round doubles the expression."""
    size = x.shape[0]
    for step in range(40):
        size = (size * size + step) % (x.shape[0] + step + 1) + size // (step + 2)
        if size < 0:
            return x
    return self.linear(x) * size


def test_a_trace_that_takes_too_long_leaves_the_sizes_fixed(monkeypatch):
    check(fast := wrap(model := Forward(slow_for_sympy, linear=nn.Linear(8, 8)), strict=True), model, X)
    monkeypatch.setenv("TORCH_MODCACHE_TRACE_SECONDS", "0.5")
    for rows in (5, 7):
        check(fast, model, torch.randn(rows, 8))
    assert any("sizes stay fixed" in reason and "took over 0.5 s" in reason for reason in reasons(fast, "miss"))
    assert counts(fast)[0] == 4  # the dynamic trace is tried once


@pytest.mark.parametrize("safe_points", range(4))
def test_the_time_limit_can_end_a_trace_with_gradients_at_any_safe_point(safe_points, monkeypatch):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 1), nn.Sigmoid())
    passed, check_time = count(), Watchdog.check

    def check_late(watchdog):
        if next(passed) == safe_points:
            watchdog._seconds = 0
        check_time(watchdog)

    monkeypatch.setattr(Watchdog, "check", check_late)
    with torch.enable_grad():
        check(fast := wrap(model, dynamic=True), model, torch.randn(3, 2, 4, 5))
    assert any("took over" in reason for reason in reasons(fast, "miss"))


@pytest.mark.slow
def test_swin_at_a_second_size(monkeypatch):
    monkeypatch.setenv("TORCH_MODCACHE_TRACE_SECONDS", "3")
    config = transformers.SwinConfig(embed_dim=8, depths=[2, 2, 2], num_heads=[1, 1, 1])
    fast = wrap(model := transformers.SwinModel(config).eval())
    for side in (224, 256):
        check(fast, model, torch.randn(1, 3, side, side))


@pytest.fixture
def tracers(monkeypatch, tmp_path):
    """Gives the ids of the processes that have traced."""
    log, capture = tmp_path / "tracers", stages.capture

    def noting(*args):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return capture(*args)

    monkeypatch.setattr(stages, "capture", noting)
    return lambda: set(map(int, log.read_text().split()))


@pytest.mark.slow
def test_requests_do_not_trace(tracers):
    fast = modcache.wrap(model := mlp())
    for rows in (3, 4, 5, 6, 1):
        torch.testing.assert_close(fast(x := torch.randn(rows, 8)), model(x))
    modcache.wait(fast)
    for rows in (3, 1, 9):
        torch.testing.assert_close(compiled_call(fast, x := torch.randn(rows, 8)), model(x))
    assert len(tracers()) == 3 and os.getpid() not in tracers()
    assert counts(fast)[0] == 3 and modcache.report(fast).trace_seconds > 0


@pytest.mark.slow
def test_a_varying_int_starts_no_second_trace_of_the_same_plan():
    fast = modcache.wrap(model := Forward(lambda self, x, step: x * step))
    for rows, step in itertools.product((2, 3, 4, 5) * 2, (5, 6, 7)):
        torch.testing.assert_close(fast(x := torch.randn(rows, 8), step), model(x, step))
    assert counts(fast)[0] <= 4
    modcache.wait(fast)


@pytest.mark.slow
def test_a_model_that_changes_during_its_background_trace():
    fast = modcache.wrap(model := Forward(lambda self, x: self.linear(x) * self.gain, linear=nn.Linear(8, 8), gain=2))
    fast(X)
    model.gain = 3
    for _ in range(2):
        modcache.wait(fast)
        torch.testing.assert_close(fast(X), model(X))
    modcache.wait(fast)
    torch.testing.assert_close(compiled_call(fast, X), model(X))


@pytest.mark.slow
def test_calls_trace_for_themselves_once_a_tracing_process_has_died(monkeypatch, tracers):
    monkeypatch.setattr(tracing_process, "_detach", lambda _: os._exit(1))
    fast = modcache.wrap(model := mlp())
    for _ in range(2):
        torch.testing.assert_close(fast(X), model(X))
        modcache.wait(fast)
    torch.testing.assert_close(compiled_call(fast, X), model(X))
    assert tracers() == {os.getpid()} and any("forked process" in reason for reason in reasons(fast, "miss"))


@pytest.mark.slow
def test_forking_can_be_switched_off(monkeypatch, tracers):
    monkeypatch.setenv("TORCH_MODCACHE_FORK", "0")
    modcache.wrap(mlp())(X)
    assert tracers() == {os.getpid()}


def test_cached_only_serves_what_is_cached_and_nothing_else():
    check(wrap(model := mlp()), model, X)
    forget_process_state()
    check(fast := wrap(model, cached_only=True), model, X)
    with pytest.warns(modcache.ModcacheWarning, match=r"cached_only.*\[3, 8\] to \[5, 8\]"):
        for _ in range(3):
            torch.testing.assert_close(fast(x := torch.randn(5, 8)), model(x))
    compiled_call(fast, X)
    assert counts(fast) == (0, 0)
    with pytest.raises(modcache.CaptureError, match="cached_only"):
        wrap(model, cached_only=True, strict=True)(torch.randn(5, 8))


def test_cached_only_does_not_compile_a_cached_plan():
    check(wrap(model := mlp()), model, X)
    fast = wrap(model, backend="torchscript", cached_only=True)
    with pytest.warns(modcache.ModcacheWarning, match="cached_only"):
        for _ in range(3):
            torch.testing.assert_close(fast(X), model(X))
    assert counts(fast) == (0, 0) and modcache.report(fast).compiled_calls == 0


def test_cached_only_serves_the_parts_of_a_model_that_is_not_one_graph():
    model = Forward(lambda self, x: self.b(self.a(x) * int(x.sum() > -99)), a=Block(), b=Block())
    modcache.warmup(wrap(model), X)
    forget_process_state()
    modcache.warmup(fast := wrap(model, cached_only=True, strict=True), X)
    torch.testing.assert_close(compiled_call(fast, X, share=0.95), model(X))
    assert counts(fast) == (0, 0)


def test_baking_a_model_that_dynamo_would_divide(monkeypatch):
    monkeypatch.setenv("TORCH_MODCACHE_DYNAMO", "0")
    model = Forward(lambda self, x: self.b(self.a(x) * int(x.sum() > -99)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    modcache.warmup(wrap(model, dynamic=True), X)
    forget_process_state()
    modcache.warmup(fast := wrap(model, dynamic=True, cached_only=True, strict=True), X)
    torch.testing.assert_close(compiled_call(fast, X[:1], share=0.95), model(X[:1]))
    assert counts(fast) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("example", [(2, 7), (1, 7), (1, 1)])
def test_one_dynamic_warmup_covers_every_size(example):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()

    def inputs(*shape):
        return {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}

    modcache.warmup(fast := wrap(model, dynamic=True, strict=True), **inputs(*example))
    before = counts(fast)
    for shape in [(1, 1), (1, 9), (4, 1), (5, 5), (2, 33), (16, 2)]:
        given = inputs(*shape)
        given["attention_mask"][-1, 3:] = 0
        torch.testing.assert_close(compiled_call(fast, **given), model(**given))
    assert counts(fast) == before


@pytest.mark.slow
def test_a_long_wait_is_logged_without_a_terminal(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "SECONDS_BEFORE_A_WAIT_IS_LOGGED", 0.1)
    with ThreadPoolExecutor() as pool, caplog.at_level(logging.WARNING):
        job = pool.submit(time.sleep, 1.2)
        waiting.wait_for(lambda: [] if job.done() else [job])
    assert [message.partition(" after")[0] for message in caplog.messages] == ["still compiling"]


@pytest.mark.slow
def test_a_cache_baked_into_an_image(tmp_path):
    """The recipe in docs/cache.md. The server has neither a compiler nor a cache that it can write to."""
    model = "model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).eval()\n"
    bake = "fast = modcache.wrap(model, dynamic=True, strict=True)\nmodcache.warmup(fast, torch.ones(2, 8))\n"
    run_script(tmp_path / "bake.py", f"{model}{bake}finish(fast, model, torch.ones(2, 8))", server=WITH_COMPILERS)
    serve = """\
fast = modcache.wrap(model, dynamic=True, cached_only=True, strict=True)
modcache.warmup(fast, torch.ones(2, 8))
fast(torch.ones(1, 8))
finish(fast, model, torch.randn(37, 8), has_dynamo="torch._dynamo" in sys.modules)
"""
    (image := (tmp_path / "cache").rename(tmp_path / "image")).chmod(0o555)
    report = run_script(tmp_path / "serve.py", model + serve, {"TORCH_MODCACHE_DIR": str(image), "PATH": ""})
    assert [report[name] for name in ("traces", "compiles", "eager_calls", "compiled_calls")] == [0, 0, 0, 3]
    assert not report["has_dynamo"] and not report["stderr"]
