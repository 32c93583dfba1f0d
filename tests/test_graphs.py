"""Inputs, outputs, control flow and side effects."""

import collections
import copy
import dataclasses
import itertools
import logging
import math
import random
import sys
import threading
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
    mlp,
    own_warnings,
    reasons,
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


def test_inputs_of_any_layout_dtype_and_rank():
    model = Forward(lambda self, x: (x * 2).flatten().cumsum(0) + x.sum())
    fast = wrap(model)
    image = torch.randn(2, 3, 4, 5)
    for x in (X, X.t(), X[:, 1::2], X[1:], X[:1].expand(3, 8), X.double(), X.long(), X[0], X[0, 0], image):
        check(fast, model, x)
    check(fast, model, image.contiguous(memory_format=torch.channels_last))


SIZES = [1, 2, 7, 0, *range(3, 33)]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (stack, lambda n: (n, 8)),
        (stack, lambda n: (2, n, 8)),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True)).eval(), lambda n: (n, 3, 6, 6)),
    ],
)
def test_one_varying_dimension_needs_at_most_three_plans(make, shape):
    fast = wrap(model := make())
    for size in SIZES:
        check(fast, model, torch.randn(shape(size)))
    assert modcache.report(fast).traces <= 3
    assert any("input sizes" in reason for reason in reasons(fast, "miss"))


def test_slices_of_a_longer_tensor_share_a_plan():
    fast = wrap(model := mlp())
    whole = torch.randn(2, 40, 8)
    for length in range(2, 30):
        check(fast, model, whole[:, :length])
    assert modcache.report(fast).traces == 2


def test_sizes_that_agreed_may_part():
    fast = wrap(model := Forward(lambda self, a, b: a.sum() + b.mean()))
    for a, b in [(2, 2), (3, 3), (4, 4), (4, 5), (6, 3), (7, 7)]:
        check(fast, model, torch.randn(a), torch.randn(b))
    assert modcache.report(fast).traces == 3


def test_new_process_meets_a_new_size_without_tracing():
    model = stack()
    for size, traces in [(2, 1), (3, 1), (19, 0)]:
        forget_process_state()
        check(fast := wrap(model), model, torch.randn(size, 8))
        assert modcache.report(fast).traces == traces


def test_branch_on_a_shape():
    model = Forward(lambda self, x: (x * 2 if len(x.shape) and x.shape[0] > 4 else x - 1, x.shape[0] // 2, x.shape))
    fast = wrap(model)
    for size in (2, 3, 4, 5, 9, 3, 12):
        check(fast, model, torch.randn(size, 2))
    assert modcache.report(fast).traces == 3


def test_change_in_a_branch_that_only_other_sizes_take():
    model = Forward(lambda self, x: x * self.long if x.shape[0] > 4 else x + 1, long=2)
    for model.long in (2, 3):
        forget_process_state()
        fast = wrap(model)
        for size in (2, 3, 8):
            check(fast, model, torch.randn(size))


def test_model_is_compiled_once_the_obstacle_is_switched_off():
    model = Forward(lambda self, x: x * (x.max().item() if self.debug else 2), debug=True)
    fast = wrap(model)
    fast(X)
    model.debug = False
    check(fast, model, X)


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
    check(fast, model, X)
    assert [subgraph.origin for subgraph in modcache.report(fast).subgraphs] == ["compiled", "eager", "compiled"]
    state.update(gain=3.0, slope=5.0)
    check(fast, model, X)
    with torch.enable_grad():
        modcache.warmup(fast, x := X.clone().requires_grad_())
        state["slope"] = 7.0
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (compiled_call(fast, x), model(x))))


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


def test_size_turned_into_text_stays_fixed():
    fast = wrap(model := Forward(lambda self, x: x * self.gains.get(f"{x.shape[0]}", 1), gains={"5": 2}))
    for size in (2, 3, 5):
        check(fast, model, torch.ones(size))


def test_len_and_sqrt_leave_a_size_dynamic():
    fast = wrap(model := Forward(lambda self, x: x.view(len(x), -1) / math.sqrt(x.shape[0])))
    for size in range(2, 9):
        check(fast, model, torch.ones(size, 2, 2))
    assert modcache.report(fast).traces == 2 and "len" not in globals()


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


def test_logging_that_is_switched_on_later(caplog):
    logger = logging.getLogger("model")
    check(fast := wrap(model := Forward(lambda self, x: logger.info("called") or x * 2)), model, X)
    with caplog.at_level(logging.INFO, "model"), runs_eagerly("clock"):
        fast(X), fast(X)
    assert caplog.messages == ["called", "called"]


def test_fused_attention_gives_a_contiguous_result():
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    model = Forward(lambda self, x: self.attention(x, x, x)[0].view(-1, 8), attention=attention)
    check(wrap(model), model, torch.randn(2, 3, 8))


def test_constant_of_one_element_with_a_stride():
    table = numpy.arange(6, dtype="float32")
    model = Forward(lambda self, x: x + torch.as_tensor(table[1::6]))
    check(wrap(model), model, X)
