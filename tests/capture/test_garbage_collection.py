"""What the garbage collector happens to run during forward is no part of the model."""

import functools
import gc
import time

import pytest
import torch
from fork_server import OBJECTS_BETWEEN_COLLECTIONS
from helpers import Forward, check, compiled_call, counts, mlp, wrap

from torch_modcache.process.garbage import collection_paused

X = torch.ones(3, 8)
HOOKS = {
    "reads the clock": lambda log, phase, info: log.append(time.perf_counter()),
    "takes any arguments": lambda log, *_: log.append(time.perf_counter()),
    "draws a random number": lambda log, phase, info: log.append(torch.rand(1).item()),
}


def makes_garbage(self, x):
    lists = [[] for _ in range(2 * OBJECTS_BETWEEN_COLLECTIONS)]  # enough to start collections
    return self.inner(x) * len(lists)


def assert_one_plan_that_draws_nothing(fast):
    state = torch.get_rng_state()
    compiled_call(fast, X)
    assert counts(fast)[0] == 1 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", HOOKS)
def test_a_callback(name):
    fast, log, thresholds = wrap(model := Forward(makes_garbage, inner=mlp())), [], gc.get_threshold()
    gc.callbacks.append(hook := functools.partial(HOOKS[name], log))
    try:
        check(fast, model, X)
    finally:
        gc.callbacks.remove(hook)
    assert {type(entry) for entry in log} == {float} and gc.get_threshold() == thresholds
    assert_one_plan_that_draws_nothing(fast)


def test_a_finalizer():
    class Recurring:
        """Leaves another of its kind behind, so that every collection finds one."""

        goes_on = True

        def __init__(self):
            self.cycle = self

        def __del__(self):
            if self.goes_on:
                torch.rand(1)
                Recurring()

    fast = wrap(model := Forward(makes_garbage, inner=mlp()))
    Recurring()
    try:
        check(fast, model, X)
    finally:
        Recurring.goes_on = False
    assert_one_plan_that_draws_nothing(fast)


def test_overlapping_pauses_end_with_the_last():
    thresholds, first, second = gc.get_threshold(), collection_paused(), collection_paused()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold() == thresholds
