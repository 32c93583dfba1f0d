"""What other threads do during a trace is theirs, and what the trace does leaves nothing behind."""

import contextlib
import threading
import types

import pytest
import torch
from helpers import Forward, check, mlp, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.capture import trace

X = torch.linspace(-1, 1, 24).reshape(3, 8)
pytestmark = pytest.mark.filterwarnings("ignore::torch_modcache.ModcacheWarning")


@contextlib.contextmanager
def during_the_trace(monkeypatch, action):
    """Another thread acts once, when forward has been traced and the trace's own writes are not yet undone."""
    asked, done, run_forward = threading.Event(), threading.Event(), trace.outcome_of

    def act():
        assert asked.wait(60)
        action()
        done.set()

    def outcome_of(*args):
        outcome = run_forward(*args)
        asked.set()
        assert done.wait(60)
        return outcome

    (thread := threading.Thread(target=act)).start()
    with monkeypatch.context() as patch:
        patch.setattr(trace, "outcome_of", outcome_of)
        yield
    thread.join()


def scaled(self, x):
    x = self.net(x)
    x += self.scale * self.settings.shift * sum(self.factors) * self.table["a"]
    return x


CHANGES = {
    "attribute": lambda model: setattr(model, "scale", 5.0),
    "nested attribute": lambda model: setattr(model.settings, "shift", 5.0),
    "list": lambda model: model.factors.append(5.0),
    "dict": lambda model: model.table.update(a=5.0),
    "weights": lambda model: model.net.load_state_dict(
        {k: v + 1 for k, v in model.net.state_dict().items()}, assign=True
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_threads_write_stays(change, monkeypatch):
    def make():
        torch.manual_seed(0)
        settings = types.SimpleNamespace(shift=1.0)
        return Forward(scaled, net=mlp(), scale=2.0, settings=settings, factors=[1.0], table={"a": 1.0})

    fast, changed = wrap(model := make(), strict=True), make()
    CHANGES[change](changed)
    with during_the_trace(monkeypatch, lambda: CHANGES[change](model)):
        fast(X)
    check(fast, changed, X)


def counts_in_an_attribute(self, x):
    self.calls += 1
    return x * self.calls


def counts_in_a_plain_object(self, x):
    self.state.calls += 1
    return x * self.state.calls


def counts_under_a_computed_name(self, x):
    setattr(self.state, self.name, self.state.calls + 1)
    return x * self.state.calls


def counts_in_lists(self, x):
    for child in self.parts:
        child.history.append(1)
    return x * len(self.parts[0].history)


def counts_in_a_dict(self, x):
    def bump(table):
        table["calls"] += 1

    bump(self.table)
    return x * self.table["calls"]


@pytest.mark.parametrize(
    "forward",
    [counts_in_an_attribute, counts_in_a_plain_object, counts_under_a_computed_name, counts_in_lists, counts_in_a_dict],
)
def test_the_traces_own_write_is_undone_beside_another_threads(forward, monkeypatch):
    parts = nn.ModuleList(Forward(None, history=[]) for _ in range(2))
    state = types.SimpleNamespace(calls=0)
    model = Forward(forward, calls=0, state=state, name="calls", parts=parts, table={"calls": 0})
    fast = wrap(model)
    with during_the_trace(monkeypatch, lambda: setattr(model, "training", False)):
        assert torch.equal(fast(X), X)
    assert torch.equal(fast(X), X * 2) and not model.training


def uses_len(self, x):
    return x / len(x) * isinstance(x, torch.Tensor) * getattr(self, "scale", 1)


def test_models_that_trace_at_once_leave_the_globals_as_they_were():
    before, wrappers = dict(globals()), [wrap(Forward(uses_len, scale=scale), strict=True) for scale in (1, 2, 3)]

    def call(fast):
        for rows in (2, 3, 4):
            fast(torch.ones(rows, 8))

    threads = [threading.Thread(target=call, args=[fast]) for fast in wrappers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert globals() == before
    assert [(modcache.report(fast).traces, modcache.report(fast).compiled_calls) for fast in wrappers] == [(2, 1)] * 3
