"""With default options, programs are made in a forked copy, and no compiler starts."""

import os
import time

import pytest
import torch
from helpers import check, compiled_call, counts, forget_process_state, mlp, run_script, stack, start_script, wrap

import torch_modcache as modcache
from torch_modcache.backends.native import NativeBackend
from torch_modcache.compiler import process
from torch_modcache.planning import tracing_process

X = torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.fixture
def builders(monkeypatch, tmp_path):
    """Gives the ids of the processes that have lowered a graph."""
    log, compile_frozen = tmp_path / "builders", NativeBackend.compile_frozen

    def noting(*args):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        return compile_frozen(*args)

    monkeypatch.setattr(NativeBackend, "compile_frozen", noting)
    monkeypatch.delattr(process, "_CompilerProcess")
    return lambda: set(map(int, log.read_text().split()))


def call_wait_and_call(fast, model):
    torch.testing.assert_close(fast(X), model(X))
    modcache.wait(fast)
    torch.testing.assert_close(compiled_call(fast, X), model(X))


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"freeze": True, "dynamic": True}], ids=str)
def test_the_copy_that_traces_makes_the_programs(builders, options):
    call_wait_and_call(fast := modcache.wrap(model := stack(), **options), model)
    assert counts(fast) == (1, 3) and len(builders()) == 1 and os.getpid() not in builders()


def test_the_calls_autocast_has_no_say_in_the_programs(builders):
    with torch.autocast("cpu"):
        fast = modcache.wrap(model := stack())
        fast(X), modcache.wait(fast)
        torch.testing.assert_close(compiled_call(fast, X), model(X), atol=0.05, rtol=0.05)
    assert os.getpid() not in builders()


def test_a_copy_makes_the_programs_of_a_cached_plan(builders):
    check(wrap(model := stack(), backend="eager"), model, X)
    for work in [(0, 3), (0, 0)]:
        forget_process_state()
        call_wait_and_call(fast := modcache.wrap(model), model)
        assert counts(fast) == work
    assert len(builders()) == 1 and os.getpid() not in builders()


def test_programs_are_made_here_if_the_copy_dies(builders, monkeypatch):
    check(wrap(model := stack(), backend="eager"), model, X)
    monkeypatch.setattr(tracing_process, "_detach", lambda _: os._exit(1))
    call_wait_and_call(modcache.wrap(model), model)
    assert builders() == {os.getpid()}


def test_a_failure_in_the_copy_is_reported(monkeypatch):
    monkeypatch.setattr(NativeBackend, "compile_frozen", lambda *_: 1 / 0)
    fast = modcache.wrap(model := mlp(), backend="native")
    with pytest.warns(modcache.ModcacheWarning, match="native failed.*ZeroDivisionError"):
        fast(X), modcache.wait(fast)
    torch.testing.assert_close(fast(X), model(X))


FIRST_CALL = """
import helpers
started = []
sys.addaudithook(lambda event, _: event in ("os.fork", "subprocess.Popen") and started.append(event))
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 8), helpers.Block()).eval()
(fast := modcache.wrap(model, freeze=True))(x := torch.randn(2, 3, 8, 8))
"""
HEAVY = ("torch._dynamo", "torch._inductor", "sympy", "torch_modcache.native.lowering")


@pytest.mark.slow
def test_a_script_that_ends_at_once_leaves_a_warm_start_that_imports_and_starts_nothing(tmp_path, cache):
    first = start_script(tmp_path / "script.py", f"{FIRST_CALL}assert started == ['os.fork'], started")
    assert first.communicate(timeout=120) == ("", "") and first.returncode == 0
    deadline = time.monotonic() + 120
    while not any(cache.glob("code-*")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    ending = (
        f"fast(x)\nfinish(fast, model, x, started=started, heavy=[name for name in {HEAVY} if name in sys.modules])"
    )
    second = run_script(tmp_path / "script.py", FIRST_CALL + ending)
    assert (second["traces"], second["compiles"], second["compiled_calls"]) == (0, 0, 3)
    assert second["started"] == second["heavy"] == []
