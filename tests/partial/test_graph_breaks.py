"""Models that are not one graph."""

import copy
import os
import random

import numpy
import pytest
import torch
from helpers import (
    WITH_COMPILERS,
    WITH_TORCH,
    Block,
    Forward,
    assert_compiled,
    compiled_call,
    counts,
    forget_process_state,
    placed,
    reasons,
    run_script,
    stack,
    wrap,
)
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 24).reshape(3, 8)
MOST = 0.98  # of the arithmetic: the little between the graphs runs as Python


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = stack(4), nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        hidden = self.body(x)
        return self.left(hidden) if x.sum() > 0 else self.right(hidden)


def swallows_errors(self, x):
    try:
        return x * 2 if x.sum() > 0 else -x
    except BaseException:
        return x * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * 2 if x.sum() > 0 else -x,
        lambda self, x: x * x.max().item(),
        lambda self, x: x[x > 0],
        lambda self, x: x * self.gain.tolist()[0],
        lambda self, x: x * float(self.gain.numpy()[0]),
        lambda self, x: x * torch.tensor([self.gain[0], self.gain[0]]).sum(),
        lambda self, x: x * torch.Tensor([self.gain[0]]),
        lambda self, x: x[:, [self.column]],
        lambda self, x: x + torch.from_numpy(self.array).add_(1),
        lambda self, x: x * int(dict(os.environ).get("MODCACHE_TEST_GAIN", 1)),
        swallows_errors,
    ],
)
@pytest.mark.filterwarnings("ignore::torch_modcache.ModcacheWarning")
def test_nothing_that_python_reads_is_frozen(function, monkeypatch):
    members = {"gain": torch.ones(1), "column": torch.tensor(0), "array": numpy.ones(8), "body": stack()}
    plain = Forward(lambda self, x: (function(self, x), self.body(x)), **members)
    fast = wrap(copy.deepcopy(plain))
    for step in range(6):
        monkeypatch.setenv("MODCACHE_TEST_GAIN", str(step))
        x = X + (-1) ** step * (step + 1)
        torch.testing.assert_close(fast(x), plain(x))
        for model in (fast, plain):
            model.gain += 1
            model.column += 1
    assert_compiled(fast, MOST)


def test_both_branches_compile_and_a_new_process_compiles_nothing():
    model = Branching()
    for warm in (False, True):
        forget_process_state()
        torch.compiler.reset()
        fast = wrap(model, strict=True)
        for x in (X + 1, X - 1):
            modcache.warmup(fast, x)
        for x in (X + 2, X - 2):
            torch.testing.assert_close(compiled_call(fast, x, share=MOST), model(x))
        assert (counts(fast)[1] == 0) == warm
    subgraphs = modcache.report(fast).subgraphs
    assert len(subgraphs) == 7 and len({subgraph.key for subgraph in subgraphs}) == 4  # cut at its blocks
    assert any("branches on a tensor's values" in reason for reason in reasons(fast, "eager"))


def test_sizes_cost_a_bounded_number_of_plans():
    fast = wrap(model := Branching(), strict=True)
    for rows in range(2, 30):
        torch.testing.assert_close(fast(x := torch.rand(rows, 8)), model(x))
    assert modcache.report(fast).compiled_calls >= 24 and counts(fast)[0] <= 6
    assert_compiled(fast, MOST)


def test_the_parts_fail_over(npu):
    fast = wrap(model := Branching(), devices=["npu-a", "cpu"])
    modcache.warmup(fast, X + 1)
    assert set(placed(fast)) == {"npu-a"}
    npu.fail()
    torch.testing.assert_close(fast(X + 1), model(X + 1))
    assert set(placed(fast)) == {"cpu"}
    modcache.wait(fast)
    torch.testing.assert_close(compiled_call(fast, X + 1, share=MOST), model(X + 1))


def test_a_hook_added_later_fires():
    fast, calls = wrap(model := Branching()), []
    modcache.warmup(fast, X)
    model.body[1].register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        fast(X)
    assert len(calls) == 3
    assert_compiled(fast, MOST)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize(
    "make", [Branching, lambda: Forward(lambda m, x: m.b(Reverse.apply(m.a(x))), a=Block(), b=Block())]
)
def test_training(make):
    fast = wrap(copy.deepcopy(plain := make()), strict=True)
    with torch.enable_grad():
        modcache.warmup(fast, X)
        compiled_call(fast, X, share=MOST).square().sum().backward()
        plain(X).square().sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (fast, plain)))


def test_python_state_and_draws_stay_live_around_compiled_children():
    def forward(self, x):
        self.history.append(len(self.history))
        return self.body(x) * random.random() + self.history[-1]

    fast = wrap(copy.deepcopy(plain := Forward(forward, body=stack(), history=[])), strict=True)
    results = []
    for model in (fast, plain):
        random.seed(0)
        results.append([model(X) for _ in range(6)])
    torch.testing.assert_close(*results)
    assert fast.history == plain.history and modcache.report(fast).compiled_calls >= 3
    assert_compiled(fast, MOST)


def test_a_forward_with_no_graph_at_all_says_so():
    fast = wrap(Forward(lambda self, x: x.tolist()))
    with pytest.warns(modcache.ModcacheWarning, match="finds no graph"):
        assert fast(X) == fast(X) == X.tolist()


def test_torch_compile_takes_a_wrapped_model():
    model, graphs = stack(), []
    compiled = torch.compile(wrap(model), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(compiled(X), model(X))
    assert len(graphs) == 1


@pytest.mark.slow
def test_torch_compile_finds_the_back_end_by_name(tmp_path):
    source = """
        from tests.partial.test_graph_breaks import X, Branching
        model = Branching()
        fast = torch.compile(model, backend="modcache", options=DEFAULT_OPTIONS)
        finish(fast, model, X + 1)
    """
    cold, warm = (run_script(tmp_path / "script.py", source, server=server) for server in (WITH_COMPILERS, WITH_TORCH))
    assert cold["compiles"] == 4 and cold["compiled_calls"] == 2
    assert (warm["traces"], warm["compiles"], warm["compiled_calls"]) == (0, 0, 2)


def test_a_buffer_that_is_made_with_nn_buffer():
    def forward(self, x):
        x = x + self.shift
        return x * 2 if x.sum() > 0 else x

    model, x = Forward(forward, shift=torch.nn.Buffer(torch.ones(3))), torch.ones(3)
    modcache.warmup(fast := wrap(model, strict=True), x)
    torch.testing.assert_close(compiled_call(fast, x), model(x))


def test_a_model_that_packs_its_own_sequences():
    def forward(self, x, lengths):
        states, _ = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths))
        return self.head(nn.utils.rnn.pad_packed_sequence(states)[0])

    model, inputs = (
        Forward(forward, lstm=nn.LSTM(8, 16), head=nn.Linear(16, 2)),
        (torch.randn(5, 2, 8), torch.tensor([5, 3])),
    )
    modcache.warmup(fast := wrap(model, strict=True), *inputs)
    torch.testing.assert_close(compiled_call(fast, *inputs, share=MOST), model(*inputs))
