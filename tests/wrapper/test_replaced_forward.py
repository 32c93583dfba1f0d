"""A forward that is set on a wrapper, as Accelerate does, is the one thing that it does not share with its model."""

import copy
import pickle
from functools import partial

import pytest
import torch
from helpers import check, mlp, wrap
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 32).view(4, 8)


def doubled(forward, x):
    return forward(x) * 2


def doubling(model):
    fast = wrap(model)
    fast.forward = partial(doubled, fast.forward)
    return fast


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_a_copy_has_it_around_its_own_weights(copied):
    twin, expected = copied(doubling(model := mlp())), model(X) * 2
    for weight in model.parameters():
        weight.zero_()
    check(twin, lambda x: expected, X)


def test_pickles_name_a_function_that_does_not_move():
    assert b"torch_modcache.runtime.wrapper\nrestore_forward\n" in pickle.dumps(doubling(mlp()), protocol=2)


@pytest.mark.parametrize("copied", [copy.copy, lambda fast: fast._replicate_for_data_parallel()])
def test_a_shallow_copy_has_it(copied):
    torch.testing.assert_close(copied(doubling(model := mlp()))(X), model(X) * 2)


def test_wrapping_again_keeps_it_with_a_warning():
    with pytest.warns(modcache.ModcacheWarning, match="earlier options"):
        fast = wrap(doubling(model := mlp()))
    torch.testing.assert_close(fast(X), model(X) * 2)


def test_torch_compile_sees_it_come_change_and_go():
    fast = wrap(model := mlp())
    compiled = torch.compile(lambda x: fast(x), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(X), model(X))
    for factor in (2, 4):
        fast.forward = partial(doubled, fast.forward)
        torch.testing.assert_close(compiled(X), model(X) * factor)
    del fast.forward
    torch.testing.assert_close(compiled(X), model(X))


def test_an_outer_plan_sees_it_come_change_and_go():
    outer, factor = wrap(nn.Sequential(inner := wrap(model := mlp()))), [2]
    check(outer, model, X)
    forward = inner.forward
    inner.forward = lambda x: forward(x) * factor[0]
    check(outer, lambda x: model(x) * 2, X)
    factor[0] = 3
    check(outer, lambda x: model(x) * 3, X)
    del inner.forward
    check(outer, model, X)


def test_it_cannot_be_packed_until_the_earlier_one_is_put_back(tmp_path):
    fast, key = wrap(model := mlp().eval()), modcache.generate_key()
    modcache.warmup(fast, X)
    fast.forward = partial(doubled, earlier := fast.forward)
    with pytest.raises(modcache.ModcacheError, match="forward that was set on the wrapper"):
        modcache.pack(fast, tmp_path / "model.enc", key)
    fast.forward = earlier
    modcache.pack(fast, tmp_path / "model.enc", key)
    torch.testing.assert_close(modcache.load(tmp_path / "model.enc", key)(X), model(X))
