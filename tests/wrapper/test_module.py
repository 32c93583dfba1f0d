"""The wrapper stands in for the model, and the controls do what they say."""

import copy
import cProfile
import gc
import inspect
import io
import json
import pickle
import sys
import tracemalloc
import weakref
from functools import partial

import pytest
import torch
from helpers import TESTS, Block, Forward, assert_compiled, check, compiled_call, counts, mlp, stack, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache import internals
from torch_modcache.reporting.journal import MOST_EVENTS, EventKind, Journal

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def test_looks_like_the_model_and_shares_its_state():
    fast = wrap(model := stack())
    assert isinstance(fast, nn.Sequential) and repr(fast) == repr(model) and len(fast) == len(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(fast).forward) == inspect.signature(nn.Sequential.forward)
    assert fast[1] is model[1] and type(fast[1:3]) is nn.Sequential
    assert fast.train() is fast and model.training
    fast.label = "shared"
    assert model.label == "shared"
    model(X)
    assert modcache.report(fast).eager_calls == 0


def save_and_load(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast)), save_and_load])
def test_copies_are_wrapped_and_independent(duplicate):
    fast = wrap(model := stack())
    check(fast, model, X)
    twin = duplicate(fast)
    check(twin, model, X)
    twin[0].weight.zero_()
    assert model[0].weight.any() and not torch.equal(twin(X), fast(X)) and counts(twin) == (0, 0)


def test_a_wrapper_that_the_first_release_pickled():
    stored = (TESTS / "formats" / "1-wrapper.pickle").read_bytes()
    fast = pickle.loads(stored)
    expected = X.sum(1, keepdim=True).expand(-1, 2) / 2 + 1
    for call in (fast, partial(compiled_call, fast)):
        torch.testing.assert_close(call(X), expected)
    assert all(b"torch_modcache.runtime.wrapper" in data for data in (stored, pickle.dumps(fast)))


def test_torch_func():
    fast = wrap(model := mlp())
    check(fast, model, X)
    weights = mlp().state_dict()
    torch.testing.assert_close(*(torch.func.functional_call(module, weights, X) for module in (fast, model)))
    check(fast, model, X)
    with pytest.warns(modcache.ModcacheWarning, match="torch.func"):
        for transform in (torch.func.vmap, torch.func.jacrev, torch.func.jacfwd):
            torch.testing.assert_close(transform(fast)(X), transform(model)(X))


def test_del_frees_the_weights_without_the_cycle_collector():
    fast = wrap(model := stack())
    check(fast, model, X)
    gc.collect()
    weight = weakref.ref(model[1].up.weight)
    gc.disable()
    try:
        del fast, model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_memory_is_flat():
    fast = wrap(Forward(lambda self, x: x * 2))
    for size in range(2, 600):
        fast(torch.ones(size))
    tracemalloc.start()
    for size in range(2, 3000):
        fast(torch.ones(size))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**20 and modcache.report(fast).traces == 2
    assert_compiled(fast)


def test_forward_that_a_library_replaces():
    fast = wrap(model := mlp())
    inner = fast.forward
    fast.forward = lambda x: inner(x) * 2
    fast(X)
    torch.testing.assert_close(compiled_call(fast, X), model(X) * 2)


def test_wrapped_twice_and_wrapped_inside_another():
    inner = wrap(wrap(block := Block()))
    check(inner, block, X)
    outer = wrap(nn.Sequential(inner, nn.Tanh()))
    check(outer, nn.Sequential(block, nn.Tanh()), X)


def test_warmup_changes_no_buffer_input_or_random_state():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(8), nn.Dropout(0.5))
    fast = wrap(model, background=True)
    x, state, random_state = X.clone(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modcache.warmup(fast, x)
    torch.testing.assert_close((x, model.state_dict(), torch.get_rng_state()), (X, state, random_state))
    compiled_call(fast, x, share=0.7)


def test_profilers_and_debuggers_keep_their_hooks():
    def tracer(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        with cProfile.Profile() as profile:
            hook = sys.getprofile()
            check(wrap(model := mlp()), model, X)
            assert sys.getprofile() is hook and sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert profile.getstats()


def test_report_as_text_html_and_data():
    model = nn.Sequential()
    model.add_module("<b>bold</b>", mlp())
    check(fast := wrap(model), model, X)
    report = modcache.report(fast)
    assert "<b>bold</b>" in str(report) and "no plan is cached for Sequential" in str(report)
    assert "&lt;b&gt;bold" in report._repr_html_() and "<b>" not in report._repr_html_()
    data = json.loads(json.dumps(report.to_dict()))
    assert [data[name] for name in ("traces", "compiles", "compiled_calls", "eager_calls")] == [1, 1, 1, 1]
    assert data["subgraphs"][0].items() >= {"device": "cpu", "preferred_device": "cpu", "backend": "native"}.items()


def test_events_are_bounded():
    journal = Journal()
    for number in range(5 * MOST_EVENTS):
        journal.note(EventKind.MISS, str(number))
    assert len(journal.events()) == MOST_EVENTS


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: modcache.wrap("model.pt"), TypeError, "torch.nn.Module.*not a str"),
        (lambda: modcache.wrap(nn.ReLU), TypeError, "not the class ReLU"),
        (lambda: modcache.wrap(mlp(), backend="inducter"), ValueError, "inductor, .*compile, torchscript, eager"),
        (lambda: modcache.wrap(mlp(), cache=True), TypeError, "folder"),
        (lambda: modcache.report(mlp()), TypeError, "plain Sequential"),
        (lambda: modcache.register_backend(object()), TypeError, "Backend"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", internals.NAMES)
def test_private_name_of_torch_still_exists(name):
    assert getattr(internals, name) is not None


def test_module_keeps_its_state_where_we_look():
    names = {internals.PARAMETERS, internals.BUFFERS, internals.CHILDREN, *internals.FORWARD_HOOKS}
    assert names <= vars(nn.Module()).keys() and hasattr(nn.Module, internals.CALL_OVERRIDE)


def test_change_of_class_reaches_the_model():
    fast = wrap(model := nn.LazyLinear(2))
    fast(X)
    check(fast, model, X)
    nn.utils.parametrizations.weight_norm(fast)
    check(fast, model, X)
    assert isinstance(fast, type(model)) and torch.equal(fast.weight, model.weight)
