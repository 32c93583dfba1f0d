"""Real restarts, and the compiler process."""

import os
import signal
import time

import plugins
import pytest
import torch
from helpers import (
    WITH_COMPILERS,
    WITH_TORCH,
    check,
    compiled_call,
    mlp,
    own_warnings,
    reasons,
    result_of,
    run_script,
    stack,
    start_script,
    wrap,
)
from torch import nn

import torch_modcache as modcache
from torch_modcache.cache import memory

X = torch.linspace(-1, 1, 24).reshape(3, 8)

SCRIPT = """
import extras
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
    def forward(self, x):
        return extras.finish(self.layer(x)) * float(os.environ["GAIN"])
model = Net()
finish(modcache.wrap(model, **DEFAULT_OPTIONS), model, torch.ones(4))
"""


@pytest.mark.slow
def test_between_runs_only_what_matters_misses(tmp_path):
    def run(folder, helper, gain="2", comment="", server=WITH_COMPILERS):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "extras.py").write_text(f"{comment}\ndef finish(x):\n    {comment}\n    return {helper}")
        environment = {"GAIN": gain, "HOME": str(tmp_path / folder)}
        script = tmp_path / folder / f"{folder}.py"
        report = run_script(script, comment + SCRIPT, environment, server=server, cwd=script.parent)
        assert report["compiled_calls"] == 1
        return [event["reason"] for event in report["events"] if event["kind"] == "miss" and not event["subgraph"]]

    assert run("first", "x + 1") == ["no plan is cached for Net"]
    assert run("second", "x + 1", comment="# a remark\n", server=WITH_TORCH) == []
    assert run("second", "x + 2") == ["changed: extras.finish"]
    assert run("second", "x + 2", gain="3") == ["changed: environment variable GAIN"]


@pytest.fixture
def gate(tmp_path, monkeypatch, own_compiler_process):
    monkeypatch.setenv("GATE", str(tmp_path))
    modcache.register_backend(plugins.Gated())
    (tmp_path / "log").touch()
    yield tmp_path
    (tmp_path / "open").touch()


def compiles_begun(gate, at_least):
    deadline = time.monotonic() + 90
    while len(lines := (gate / "log").read_text().splitlines()) < at_least:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return [line.split() for line in lines]


def await_end_of(compiler):
    deadline = time.monotonic() + 60
    while os.path.exists(f"/proc/{compiler}/fd/0"):
        assert time.monotonic() < deadline, "the compiler process should end by itself"
        time.sleep(0.05)


@pytest.mark.slow
def test_calls_are_answered_eagerly_until_the_code_is_there(gate):
    fast = wrap(model := stack(), backend="gated", background=True)
    torch.testing.assert_close(fast(X), model(X))
    assert modcache.report(fast).subgraphs[0].origin == "pending"
    compiles_begun(gate, 1)
    for _ in range(2):
        torch.testing.assert_close(fast(X), model(X))
    report = modcache.report(fast)
    assert (report.eager_calls, report.subgraphs[0].origin) == (3, "pending")
    assert "code is still compiling" in reasons(fast, "eager")
    (gate / "open").touch()
    modcache.wait(fast)
    torch.testing.assert_close(compiled_call(fast, X), model(X))
    assert modcache.report(fast).compiles == 3


@pytest.mark.slow
@pytest.mark.usefixtures("own_compiler_process")
def test_compiler_has_low_priority_unless_a_caller_waits_and_sees_its_progress(monkeypatch, capsys):
    def niceness_of_compile(fast):
        pid, niceness = map(int, memory.code.get(modcache.report(fast).subgraphs[0].key).entry.payload.split())
        assert pid != os.getpid()
        return niceness - os.nice(0)

    def refuse(*_):
        raise PermissionError

    modcache.register_backend(plugins.Isolated())
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(os, "setpriority", refuse)  # as for any user but root
    fast, deadline = wrap(mlp(), backend="isolated", cache=False, background=True), time.monotonic() + 90
    while not modcache.report(fast).compiled_calls and time.monotonic() < deadline:
        fast(X), time.sleep(0.05)
    assert niceness_of_compile(fast) > 0 and "compiling" not in capsys.readouterr().err
    check(fast := wrap(model := nn.Linear(8, 3), backend="isolated", cache=False), model, X)
    assert niceness_of_compile(fast) == 0 and "compiling" in capsys.readouterr().err


@pytest.mark.slow
def test_deterministic_mode_switches_at_the_second_call():
    modcache.register_backend(plugins.Isolated())
    torch.use_deterministic_algorithms(True)
    try:
        check(wrap(model := mlp(), backend="isolated", background=True), model, X)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.usefixtures("own_compiler_process")
def test_crash_of_the_compiler_costs_one_subgraph():
    modcache.register_backend(plugins.CrashesOnBlocks())
    with pytest.warns(modcache.ModcacheWarning, match="status 9") as caught:
        check(fast := wrap(model := stack(), backend="crashes"), model, X, share=0.05)
    assert len(own_warnings(caught)) == 1
    assert [subgraph.origin for subgraph in modcache.report(fast).subgraphs] == ["compiled", *["eager"] * 4, "compiled"]


GATED = """
import helpers, plugins, signal
from torch_modcache.compiler import process
process.subprocess = helpers.ForkServer.copy_of_this_process().as_subprocess_module()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
modcache.register_backend(plugins.Gated())
model, x = helpers.stack(), torch.ones(3, 8)
fast = modcache.wrap(model, backend="gated", background=%s)
"""
WAITS = GATED % False + "finish(fast, model, x)"


@pytest.mark.slow
def test_four_cold_starts_compile_each_subgraph_once_though_one_is_killed(gate):
    victim = start_script(gate / "victim.py", WAITS, server=WITH_COMPILERS)
    ((_, interrupted),) = compiles_begun(gate, 1)
    others = [start_script(gate / f"{number}.py", WAITS, server=WITH_COMPILERS) for number in range(3)]
    victim.kill()
    victim.communicate()
    compiles_begun(gate, 2)
    (gate / "open").touch()
    reports = [result_of(other) for other in others]
    assert [report["compiled_calls"] for report in reports] == [1, 1, 1]
    finished = [graph for _, graph in compiles_begun(gate, 4)[1:]]
    assert len(finished) == len(set(finished)) == sum(report["compiles"] for report in reports) == 3
    assert interrupted in finished


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "ctrl-c"])
def test_script_that_ends_early_is_not_delayed_and_still_fills_the_cache(gate, cache, ending):
    source = GATED % (ending == "exit") + "fast(x)"
    script = start_script(gate / "short.py", source, server=WITH_COMPILERS, start_new_session=True)
    ((compiler, _),) = compiles_begun(gate, 1)
    if ending == "ctrl-c":
        os.killpg(script.pid, signal.SIGINT)
    _, errors = script.communicate(timeout=60)  # the gate is still shut
    assert ("KeyboardInterrupt" in errors) == (ending == "ctrl-c")
    (gate / "open").touch()
    await_end_of(compiler)
    assert len(list(cache.glob("code-*"))) == 3


@pytest.mark.slow
def test_compiler_ends_with_a_script_that_is_terminated(gate):
    script = start_script(gate / "terminated.py", WAITS, server=WITH_COMPILERS)
    ((compiler, _),) = compiles_begun(gate, 1)
    script.terminate()
    script.communicate(timeout=60)
    await_end_of(compiler)  # though the gate is shut
