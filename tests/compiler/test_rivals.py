"""A rival back end is timed in the compiler process, and only where that is likely to pay."""

import plugins
import pytest
import torch
from helpers import Forward, check, compiled_call, forget_process_state, mlp, reasons, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.compiler import contest, process
from torch_modcache.session import rivals

X = torch.randn(32, 64)


def sorting():
    return Forward(lambda self, x: (x * self.gain).sort().values, gain=nn.Parameter(torch.rand(64)))


@pytest.fixture
def rival(monkeypatch):
    """Enters one that is due after three calls. It wins, unless the test asks for a gain."""

    def enter(backend, least_gain=0):
        modcache.register_backend(backend)
        monkeypatch.setattr(contest, "RIVAL", backend.name)
        monkeypatch.setattr(contest, "LEAST_GAIN", least_gain)
        for name, value in {"CALLS_BETWEEN_REVIEWS": 3, "SECONDS_IN_TORCH": 0, "LEAST_SHARE_IN_TORCH": 0}.items():
            monkeypatch.setattr(rivals, name, value)

    return enter


def backends_after_some_calls(fast, x=X):
    for _ in range(8):
        fast(x)
    modcache.wait(fast)
    return [part.backend for part in modcache.report(fast).subgraphs]


@pytest.mark.slow
@pytest.mark.parametrize(("least_gain", "winner"), [(0, "isolated"), (1000, "native")])
def test_the_outcome_is_taken_up_and_cached(rival, monkeypatch, least_gain, winner):
    rival(plugins.Isolated(), least_gain)
    fast = wrap(model := sorting(), freeze=True, backend="auto")
    assert backends_after_some_calls(fast) == [winner]
    check(fast, model, X, backend=winner)
    report = modcache.report(fast)
    assert list(report.timings) == ["native", "isolated"] and "back end timed" in repr(report)
    forget_process_state()
    monkeypatch.delattr(process, "submit")
    check(fast := wrap(model, freeze=True, backend="auto"), model, X, backend=winner)
    assert backends_after_some_calls(fast) == [winner] and modcache.report(fast).timings == report.timings
    assert not any(event.kind == "build" for event in modcache.report(fast).events)


@pytest.mark.slow
def test_neither_calls_nor_warmup_wait_for_a_rival(rival, tmp_path, monkeypatch, own_compiler_process):
    monkeypatch.setenv("GATE", str(tmp_path))
    rival(plugins.Gated())
    fast = wrap(model := sorting())
    try:
        for _ in range(4):
            check(fast, model, X, backend="native")
        modcache.warmup(fast, X)
        compiled_call(fast, X, backend="native")
    finally:
        (tmp_path / "open").touch()
    modcache.wait(fast)
    check(fast, model, X, backend="gated")


@pytest.mark.slow
def test_a_winner_that_differs_in_its_first_call_gives_way_again(rival):
    rival(plugins.WrongInTheHundreds())
    fast, x = wrap(model := sorting()), X * 300
    for _ in range(2):
        backends_after_some_calls(fast, x)
        torch.testing.assert_close(fast(x), model(x))
    check(fast, model, x, backend="native")
    assert "failed the comparison" in reasons(fast, "miss")[-1] and not modcache.report(fast).timings


@pytest.mark.slow
@torch.enable_grad()
def test_training_takes_up_only_what_was_known_before_it_began(rival, monkeypatch):
    rival(plugins.Isolated())
    monkeypatch.setenv("TORCH_MODCACHE_RIVALS", "all")
    fast = wrap(model := sorting())
    assert set(backends_after_some_calls(fast)) == {"native"}
    assert modcache.report(fast).timings and "isolated" in backends_after_some_calls(wrap(model))
    monkeypatch.delenv("TORCH_MODCACHE_RIVALS")
    assert set(backends_after_some_calls(wrap(model))) == {"native"}


@pytest.mark.parametrize("case", ["own kernels", "heavy kernel", "little time", "named", "switched off", "training"])
def test_no_rival_starts_where_it_is_unwanted_or_unlikely_to_pay(rival, monkeypatch, case):
    rival(plugins.Isolated())
    jobs = []
    monkeypatch.setattr(process, "submit", lambda *job: jobs.append(job))
    model = {"own kernels": mlp(64), "heavy kernel": Forward(lambda _, x: x.double() @ x.double().T)}.get(
        case, sorting()
    )
    if case == "little time":
        monkeypatch.setattr(rivals, "SECONDS_IN_TORCH", 30)
    if case == "switched off":
        monkeypatch.setenv("TORCH_MODCACHE_RIVALS", "none")
    with torch.set_grad_enabled(case == "training"):
        fast = wrap(model, backend="native" if case == "named" else "auto")
        assert set(backends_after_some_calls(fast)) == {"native"} and not jobs


@pytest.mark.inductor
def test_inductor_is_timed(monkeypatch):
    for name, value in {"CALLS_BETWEEN_REVIEWS": 3, "SECONDS_IN_TORCH": 0, "LEAST_SHARE_IN_TORCH": 0}.items():
        monkeypatch.setattr(rivals, name, value)
    (winner,) = backends_after_some_calls(fast := wrap(model := sorting(), freeze=True, backend="auto"))
    check(fast, model, X, backend=winner)
    assert list(modcache.report(fast).timings) == ["native", "inductor"]
