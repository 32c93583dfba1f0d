"""Inputs, outputs and control flow, and what cannot be captured."""

import collections
import copy
import dataclasses
import sys
import threading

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
    mlp,
    stack,
    wrap,
)
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def runs_eagerly(match):
    return pytest.warns(modcache.ModcacheWarning, match=match)


def test_equal_blocks_compile_once_and_serve_other_models():
    fast = wrap(model := stack(depth=6))
    check(fast, model, X)
    subgraphs = modcache.report(fast).subgraphs
    assert [subgraph.name for subgraph in subgraphs] == list("01234567")
    assert len({subgraph.key for subgraph in subgraphs}) == modcache.report(fast).compiles == 3

    other_weights, deeper = stack(depth=6), stack(depth=9)
    for other, traces in [(other_weights, 0), (deeper, 1)]:
        check(fast := wrap(other, cache=False), other, X)
        assert counts(fast) == (traces, 0)
        assert {subgraph.origin for subgraph in modcache.report(fast).subgraphs} == {"memory"}


@pytest.mark.slow
def test_inputs_of_any_layout_dtype_and_rank():
    model = Forward(lambda self, x: (x * 2).flatten().cumsum(0) + x.sum())
    fast = wrap(model)
    image = torch.randn(2, 3, 4, 5)
    for x in (X, X.t(), X[:, 1::2], X[1:], X[:1].expand(3, 8), X.double(), X.long(), X[0], X[0, 0], image):
        check(fast, model, x)
    check(fast, model, image.contiguous(memory_format=torch.channels_last))


def test_model_is_compiled_once_the_obstacle_is_switched_off():
    model = Forward(lambda self, x: x * (x.max().item() if self.debug else 2), debug=True)
    fast = wrap(model)
    fast(X)
    model.debug = False
    check(fast, model, X)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Result:
    logits: torch.Tensor
    extra: object = None


class KeyValueCache:
    def __init__(self):
        self.keys = []


def nested(self, x, *, scale, extras):
    cache = KeyValueCache()
    cache.keys.append(x * scale)
    return {"pair": Pair(x + extras["bias"][0], None), "list": [Result(x - 1, "text"), (3, x.max(0))], "cache": cache}


def test_structure_is_the_same_cold_from_memory_and_from_disk():
    model = Forward(nested)
    arguments = {"scale": 2, "extras": {"bias": [torch.ones(8)]}}
    expected = model(X, **arguments)
    for source in ("compiled", "memory", "disk"):
        if source == "disk":
            forget_process_state()
        fast = wrap(model)
        for result in (fast(X, **arguments), compiled_call(fast, X, **arguments)):
            assert repr({**result, "cache": None}) == repr({**expected, "cache": None})
            assert type(result["cache"]) is KeyValueCache
            torch.testing.assert_close(result["cache"].keys, expected["cache"].keys)
        assert modcache.report(fast).subgraphs[0].origin == source


def test_argument_values_that_compare_equal_are_told_apart():
    fast = wrap(model := Forward(lambda self, x, k: 1 / (x * k) if k == 0 else x * k))
    for value in (1, 1.0, True, 0.0, -0.0, float("nan")):
        check(fast, model, torch.arange(1, 4), value)


def test_modes_hold_across_cuts_and_weights_stay_tied():
    def forward(self, ids):
        x = self.embed(ids)
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
            x = self.blocks(x)
            low = self.head(x)
        return low, self.head(x.float())

    blocks = nn.Sequential(*[Block() for _ in range(5)])
    model = Forward(forward, embed=nn.Embedding(10, 8), blocks=blocks, head=nn.Linear(8, 10, bias=False))
    model.head.weight = model.embed.weight
    fast = wrap(model)
    check(fast, model, torch.tensor([1, 2]))
    assert len(modcache.report(fast).subgraphs) > 5
    model.embed.weight.mul_(2)
    check(fast, model, torch.tensor([1, 2]))
    model.head.weight = nn.Parameter(torch.randn(10, 8))
    check(fast, model, torch.tensor([1, 2]))


def test_input_that_the_model_refuses_raises_its_own_error():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 2))
    fast = wrap(model, strict=True)
    check(fast, model, torch.tensor([1, 2]))
    for bad, error in [(torch.tensor([1, 10]), IndexError), (torch.ones(2), RuntimeError), ("text", TypeError)]:
        with pytest.raises(error) as caught:
            fast(bad)
        assert caught.value.__context__ is None
    compiled_call(fast, torch.tensor([3, 4]))
    assert modcache.report(fast).subgraphs[0].origin == "compiled"


def lazy_table(self, x):
    if self.table is None:
        self.table = torch.arange(8.0)
    return x + self.table


def test_table_stored_on_the_first_call():
    for traces in (1, 0):
        forget_process_state()
        fast = wrap(model := Forward(lazy_table, table=None))
        fast(X)
        torch.testing.assert_close(compiled_call(fast, X), X + torch.arange(8.0))
        assert type(model.table) is torch.Tensor and modcache.report(fast).traces == traces


def test_lazy_module():
    fast = wrap(model := nn.Sequential(nn.LazyLinear(4), nn.ReLU()))
    fast(X)
    check(fast, model, X)


def fails_halfway(self, x):
    self.last = x * 2
    self.history = [x + 1]
    return x if x.sum() > 0 else -x


def test_failed_capture_leaves_no_trace():
    fast = wrap(model := Forward(fails_halfway))
    before = torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled(), sys.getprofile()
    fast(X)
    assert type(model.last) is type(model.history[0]) is torch.Tensor
    assert before == (
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        sys.getprofile(),
    )


def test_trace_that_takes_another_branch_is_not_trusted():
    fast = wrap(model := Forward(lambda self, x: x * 2 if type(x) is torch.Tensor else x * 3))
    with runs_eagerly("another result"):
        for _ in range(3):
            torch.testing.assert_close(fast(X), model(X))


def test_transformer_encoder_keeps_its_fast_path_at_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3).eval()
    fast = wrap(model)
    x = torch.randn(2, 4, 8)
    check(fast, model, x)
    for padding in (torch.zeros(2, 4, dtype=torch.bool), torch.tensor([[0, 0, 1, 1], [0, 0, 0, 1]]).bool()):
        check(fast, model, x, src_key_padding_mask=padding)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    fast = wrap(model := kind(8, 4, num_layers=2).eval())
    check(fast, model, torch.randn(3, 2, 8))


def test_custom_operator_runs_live_between_compiled_parts():
    state = {"gain": 2.0, "slope": 1.0}

    @torch.library.custom_op("modcache_tests::gain", mutates_args=())
    def gain(x: torch.Tensor) -> torch.Tensor:
        return x * state["gain"]

    gain.register_fake(torch.empty_like)
    gain.register_autograd(lambda context, gradient: gradient * state["slope"])
    fast = wrap(model := Forward(lambda self, x: gain(x.sin()).cos()))
    check(fast, model, X, share=0.66)
    assert [subgraph.origin for subgraph in modcache.report(fast).subgraphs] == ["compiled", "eager", "compiled"]
    state.update(gain=3.0, slope=5.0)
    check(fast, model, X, share=0.66)
    with torch.enable_grad():
        modcache.warmup(fast, x := X.clone().requires_grad_())
        state["slope"] = 7.0
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), x) for y in (compiled_call(fast, x, share=0.66), model(x)))
        )


def test_views_of_ordinary_weights_in_inference_mode():
    fast = wrap(
        model := Forward(lambda self, x: x + self.table[:3].t()[1], table=nn.Parameter(torch.ones(5, 8))), strict=True
    )
    with torch.inference_mode():
        check(fast, model, X.t())


def test_gradients_are_never_lost():
    fast = wrap(model := mlp())
    check(fast, model, X)
    with torch.enable_grad():
        fast(X), compiled_call(fast, X).sum().backward()
        assert model[0].weight.grad is not None
        model.requires_grad_(False)
        check(fast, model, X)
        model[2].bias.requires_grad_()
        assert fast(X).requires_grad


def test_four_threads_make_the_first_call_while_a_fifth_runs_another_model():
    model, other = stack(), mlp()
    fast, expected, other_expected = wrap(model), model(X), other(X)
    barrier, done, wrong = threading.Barrier(5), threading.Event(), []

    @torch.no_grad()
    def call():
        barrier.wait()
        wrong.extend(not torch.allclose(fast(X), expected) for _ in range(3))

    def run_other():
        barrier.wait()
        while not done.wait(0.001):
            result = other(X)
            assert type(result) is torch.Tensor and torch.equal(result, other_expected)

    threads = [threading.Thread(target=target) for target in (run_other, call, call, call, call)]
    for thread in threads:
        thread.start()
    for thread in threads[1:]:
        thread.join()
    assert threads[0].is_alive()
    done.set()
    threads[0].join()
    assert wrong == [False] * 12 and counts(fast) == (1, 3) and modcache.report(fast).compiled_calls == 11


def test_value_that_settles_after_many_changes_is_compiled_in_the_end():
    fast = wrap(Forward(lambda self, x, gain: x * gain))
    with runs_eagerly("as a tensor"):
        for gain in [*range(20), *[99] * 40]:
            fast(X, float(gain))
    compiled_call(fast, X, 99.0)


@pytest.mark.parametrize(
    ("function", "read"),
    [
        (lambda self, x: lambda: x + 1, lambda result: result()),
        (lambda self, x: self.weight.detach(), lambda result: result.requires_grad),
    ],
)
def test_what_a_graph_cannot_express(function, read):
    plain = Forward(function, weight=nn.Parameter(torch.ones(2)))
    fast = wrap(copy.deepcopy(plain))
    with runs_eagerly("eagerly"):
        for step in range(3):
            torch.testing.assert_close(read(fast(X + step)), read(plain(X + step)))


def test_fused_attention_gives_a_contiguous_result():
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    model = Forward(lambda self, x: self.attention(x, x, x)[0].view(-1, 8), attention=attention)
    check(wrap(model), model, torch.randn(2, 3, 8))


def test_constant_of_one_element_with_a_stride():
    table = numpy.arange(6, dtype="float32")
    model = Forward(lambda self, x: x + torch.as_tensor(table[1::6]))
    check(wrap(model), model, X)
