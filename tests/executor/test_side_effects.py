"""Writes, aliases, output and random draws are those of eager, once for each call."""

import copy
import itertools
import logging
import random
import time

import numpy
import pytest
import torch
from helpers import (
    Block,
    Forward,
    check,
    compiled_call,
    counts,
    forget_process_state,
    own_warnings,
    wrap,
)
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def runs_eagerly(match):
    return pytest.warns(modcache.ModcacheWarning, match=match)


def changes_buffer_and_input(self, x):
    self.total += x.sum()
    self.rows[1].mul_(2)
    x[0] = 5
    x.t()[2].add_(self.total)
    return x * self.rows.sum(), x, self.rows[1]


def test_changes_to_buffers_and_inputs_happen_once():
    plain = Forward(changes_buffer_and_input)
    plain.register_buffer("total", torch.zeros(()))
    plain.register_buffer("rows", torch.ones(2, 3))
    fast = wrap(copy.deepcopy(plain))
    for _ in range(4):
        ours, theirs = X.clone(), X.clone()
        result = fast(ours)
        torch.testing.assert_close((result, ours, fast.state_dict()), (plain(theirs), theirs, plain.state_dict()))
        assert result[1] is ours and result[2].data_ptr() == fast.rows[1].data_ptr()
    assert modcache.report(fast).compiled_calls == 3


def test_overlapping_inputs_that_forward_changes():
    model = Forward(lambda self, a, b: a.add_(1) * b)
    fast = wrap(model)
    for _ in range(2):
        fast(torch.ones(4), torch.ones(4))
    ours, theirs = torch.arange(5.0), torch.arange(5.0)
    with runs_eagerly("shares memory"):
        torch.testing.assert_close(fast(ours[:4], ours[1:]), model(theirs[:4], theirs[1:]))
    torch.testing.assert_close(ours, theirs)


def test_same_tensor_twice_is_another_call():
    model = Forward(lambda self, a, b: a * 2 if a is b else a + b + 1)
    fast = wrap(model)
    check(fast, model, X, X)
    check(fast, model, X, X.clone())


def fresh_sum(self, x):
    total = torch.zeros(8)
    total += x[0]
    start = torch.tensor([1.0, 2.0])
    start += 1
    return total, start, torch.ones(2), x[:, [0, 2]]


def test_fresh_tensors_are_fresh_on_every_call():
    for _ in range(2):
        forget_process_state()
        fast = wrap(model := Forward(fresh_sum))
        check(fast, model, X)
        for tensor in compiled_call(fast, X):
            tensor.add_(100)
        check(fast, model, X)
    assert counts(fast) == (0, 0)


def test_outputs_alias_as_in_eager():
    def forward(self, x):
        y = x * 2
        return x.t()[1:], y, y[0], y, (x + 1)[:, ::2], self.table

    fast = wrap(model := Forward(forward, table=nn.Parameter(torch.ones(2))))
    x = torch.randn(4, 8)[1:]
    check(fast, model, x)
    view, y, row, same, strided, table = fast(x)
    assert view.data_ptr() == x[0, 1].data_ptr() and row.data_ptr() == y.data_ptr()
    assert same is y and table is model.table and strided.stride() == (8, 2)


CALLS = []


def counts_in_attribute(self, x):
    self.calls += 1
    return x


def appends_to_global(self, x):
    CALLS.append(1)
    self.calls = len(CALLS)
    return x


def rebinds_buffer(self, x):
    self.steps = self.steps + 1
    self.calls += 1
    return x


def advances_iterator(self, x):
    self.calls = next(self.counter)
    return x


@pytest.mark.parametrize("function", [counts_in_attribute, appends_to_global, rebinds_buffer, advances_iterator])
def test_python_state_changes_once_per_call(function):
    CALLS.clear()
    model = Forward(function, calls=0, steps=nn.Buffer(torch.zeros(())), counter=itertools.count(1))
    fast = wrap(model)
    with runs_eagerly("Python state|iterator") as caught:
        for calls in range(1, 30):
            fast(X)
            assert model.calls == calls
    assert type(model.steps) is torch.Tensor and len(own_warnings(caught)) == 1 and modcache.report(fast).traces <= 3


def test_printing_happens_once_per_call(capsys):
    fast = wrap(Forward(lambda self, x: print("called") or x * 2))
    with runs_eagerly("print"):
        fast(X), fast(X), fast(X)
    assert capsys.readouterr().out == "called\n" * 3


def shuffles(self, x):
    order = [0, 1, 2]
    random.shuffle(order)
    return x[order]


@pytest.mark.parametrize(
    "function",
    [shuffles, lambda self, x: x + numpy.random.rand(), lambda self, x: x + self.generator.normal()],
)
def test_python_and_numpy_draws_are_not_frozen(function):
    def draws(make):
        random.seed(1), numpy.random.seed(1)
        model = make(Forward(function, generator=numpy.random.default_rng(1)))
        return [model(X) for _ in range(5)]

    with runs_eagerly("random|generator"):
        torch.testing.assert_close(draws(wrap), draws(lambda model: model))


def test_clock_is_not_frozen():
    fast = wrap(Forward(lambda self, x: x.double() + time.monotonic()))
    with runs_eagerly("clock"):
        assert len({fast(X)[0, 0].item() for _ in range(3)}) == 3


def test_same_seed_gives_the_same_draws():
    def forward(self, x):
        torch.rand(3)  # unused, but it advances the generator
        return self.layers(x + torch.randn(x.shape)) * torch.rand_like(x)

    layers = nn.Sequential(*[nn.Sequential(Block(), nn.Dropout(0.5)) for _ in range(3)])
    fast = wrap(model := Forward(forward, layers=layers))

    def draws(module):
        torch.manual_seed(3)
        return [module(X) for _ in range(3)], torch.rand(1)

    torch.testing.assert_close(draws(fast), draws(model))
    assert modcache.report(fast).compiled_calls == 2


class KeyValueCache:
    def __init__(self):
        self.keys = []


def test_argument_object_that_forward_changes():
    fast = wrap(Forward(lambda self, x, cache: cache.keys.append(x * 2) or x))
    for step in range(3):
        fast(X + step, cache := KeyValueCache())
        torch.testing.assert_close(cache.keys, [(X + step) * 2])
    assert modcache.report(fast).compiled_calls == 2


def test_cache_that_grows_and_counts_needs_one_plan_for_every_length():
    def remember(self, x, cache):
        cache["keys"] = torch.cat([cache["keys"], x])
        cache["length"] += len(x)
        return cache["keys"].sum(0) / cache["length"], cache

    fast, caches = wrap(model := Forward(remember)), [{"keys": X, "length": 3} for _ in range(2)]
    modcache.warmup(fast, X[:1], caches[0])
    for _ in range(20):
        result = compiled_call(fast, X[:1], caches[0])
        torch.testing.assert_close(result, model(X[:1], caches[1]))
        assert result[1] is caches[0]
    assert counts(fast) == (1, 1)


def test_logging_that_is_switched_on_later(caplog):
    logger = logging.getLogger("model")
    check(fast := wrap(model := Forward(lambda self, x: logger.info("called") or x * 2)), model, X)
    with caplog.at_level(logging.INFO, "model"), runs_eagerly("clock"):
        fast(X), fast(X)
    assert caplog.messages == ["called", "called"]
