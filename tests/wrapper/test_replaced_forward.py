"""A forward that is set on a wrapper, as Accelerate does, is the one thing that it does not share with its model."""

import copy
import pickle
from functools import partial

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from helpers import check, compiled_call, mlp, wrap
from torch import nn

import torch_modcache as modcache

X, IDS = torch.linspace(-1, 1, 32).view(4, 8), torch.arange(10).view(2, 5)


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
    modcache.warmup(original := doubling(model := mlp()), X)
    torch.testing.assert_close(copied(original)(X), model(X) * 2)
    assert modcache.report(original).compiled_calls == 1  # whose forward it calls


def test_wrapping_again_keeps_it_with_a_warning():
    modcache.warmup(earlier := doubling(model := mlp()), X)
    with pytest.warns(modcache.ModcacheWarning, match="earlier options"):
        fast = wrap(earlier)
    torch.testing.assert_close(fast(X), model(X) * 2)
    assert modcache.report(earlier).compiled_calls == 1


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


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()


@pytest.mark.parametrize("again", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_a_copy_of_what_accelerate_has_prepared(accelerator, again):
    twin, plain = again(accelerator.prepare(wrap(bert()))), again(accelerator.prepare(bert()))
    modcache.warmup(twin, IDS)
    torch.testing.assert_close(compiled_call(twin, IDS)[0], plain(IDS)[0], atol=0.03, rtol=0)


def test_wrapping_again_what_accelerate_has_prepared(accelerator):
    fast, plain = wrap(accelerator.prepare(wrap(mlp()))), accelerator.prepare(mlp())
    plain.load_state_dict(fast.state_dict())
    modcache.warmup(fast, X)
    result = compiled_call(fast, X)
    torch.testing.assert_close(result, plain(X), atol=0.01, rtol=0)
    assert torch.equal(result, result.bfloat16().float())


def test_accelerate_puts_the_compiled_forward_back(accelerator):
    fast, plain = (
        accelerator.unwrap_model(accelerator.prepare(one), keep_fp32_wrapper=False) for one in (wrap(bert()), bert())
    )
    modcache.warmup(fast, IDS)
    torch.testing.assert_close(compiled_call(fast, IDS)[0], plain(IDS)[0])
