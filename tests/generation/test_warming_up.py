"""A warm-up measures the code of a lowered language model, in place of simulating each plan."""

import threading

import pytest
from helpers import assert_compiled, wrap
from language_models import language_model, prompt

import torch_modcache as modcache
from torch_modcache.checking import tolerance
from torch_modcache.checking.simulation import Simulation
from torch_modcache.options import Options
from torch_modcache.session.session import Session
from torch_modcache.wrapper import warmup

SHORT = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}


def warmed_up(monkeypatch, inputs):
    """On one other call beside the user's own."""
    other_calls = warmup.other_calls
    monkeypatch.setattr(warmup, "other_calls", lambda *args: other_calls(*args)[:1])
    fast = wrap(language_model("llama", num_hidden_layers=1, initializer_range=0.05), precision="int8")
    modcache.warmup(fast.generate, **inputs, **SHORT)
    before = modcache.report(fast)
    fast.generate(**inputs, **SHORT)
    fast.generate(**{name: one[:, -1:].clone() for name, one in inputs.items()}, **SHORT)
    after = modcache.report(fast)
    assert (after.eager_calls, after.traces, after.compiles) == (0, before.traces, before.compiles), after
    assert_compiled(fast)
    return after.precision


@pytest.mark.slow
def test_plans_that_fit_are_never_simulated(monkeypatch):
    monkeypatch.setattr(Simulation, "distance", lambda *_: pytest.fail("it was simulated"))
    assert 0 < warmed_up(monkeypatch, prompt(1, 5)).error < tolerance.ALLOWED_ERRORS["int8"]


@pytest.mark.slow
def test_plans_that_do_not_fit_are_widened(monkeypatch):
    monkeypatch.setitem(tolerance.ALLOWED_ERRORS, "int8", limit := 0.006)
    with pytest.warns(match="not at the precision that was asked for"):
        precision = warmed_up(monkeypatch, prompt(1, 5))
    assert precision.error <= limit and set(precision.layers.values()) != {"int8 weights"}


def test_each_thread_gathers_its_own_traces():
    session, seen = Session(Options()), []

    def gather_meanwhile():
        seen.append(session.end_of_gathering)
        with session.traces_gathered():
            seen.append(session.end_of_gathering)

    with session.traces_gathered():
        ours = session.end_of_gathering
        (thread := threading.Thread(target=gather_meanwhile)).start()
        thread.join()
        assert session.end_of_gathering is ours and not ours.is_set()
    assert seen[0] is None and seen[1] is not ours and ours.is_set() and session.end_of_gathering is None
