"""Models of which the user has given a part to `torch.compile`, or the whole."""

import pytest
import torch
from helpers import Forward, mlp, reasons, wrap
from language_models import GREEDY, language_model, prompt
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 32).view(4, 8)


@pytest.fixture
def graphs():
    """Those that Dynamo has handed to `graphs.backend`."""

    class Graphs(list):
        def backend(self, graph, examples):
            self.append(graph)
            return graph

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


def as_a_module(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def its_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def as_a_function(model, backend):
    return torch.compile(lambda x: model(x).T, backend=backend)


def two_levels():
    return Forward(lambda m, x: m.inner(x).sin(), inner=mlp())


@pytest.mark.parametrize("compiled", [as_a_module, in_place, its_forward, as_a_function])
def test_the_whole_is_left_to_it_with_a_warning(graphs, compiled):
    expected = (model := compiled(two_levels(), graphs.backend))(X)
    with pytest.warns(modcache.ModcacheWarning, match="left to torch.compile"):
        results = list(map(wrap(model), [X] * 3))
    torch.testing.assert_close(results, [expected] * 3)
    assert len(graphs) == 1


@pytest.mark.parametrize("compiled", [in_place, its_forward])
def test_a_wrapper_is_left_to_it_with_a_warning(graphs, compiled):
    fast = wrap(model := two_levels())
    with pytest.warns(modcache.ModcacheWarning, match="left to torch.compile"):
        compiled(fast, graphs.backend)
    torch.testing.assert_close(list(map(fast, [X] * 3)), [model.inner(X).sin()] * 3)
    assert len(graphs) == 1
    with pytest.raises(modcache.CaptureError, match=r"left to torch\.compile"):
        compiled(wrap(two_levels(), strict=True), graphs.backend)


class Encoder(nn.Linear):
    def encode(self, x):
        return self(x).sin()


@pytest.mark.parametrize("name", ["forward", "encode"])
def test_it_takes_a_bound_method_of_a_wrapper(graphs, name):
    fast = wrap(model := Encoder(8, 8))
    compiled = torch.compile(getattr(fast, name), backend=graphs.backend, fullgraph=True)
    torch.testing.assert_close(list(map(compiled, [X] * 3)), [getattr(model, name)(X)] * 3)
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_the_share_of_a_pipeline_follows_an_assignment(graphs):
    class Pipeline:
        components = property(vars)

        def __call__(self, x):
            return self.second(self.first(x))

    plain = Pipeline()
    plain.first, plain.second = nn.Linear(8, 8), nn.Linear(8, 8)
    modcache.warmup(fast := wrap(plain), X)
    for _ in range(3):
        fast(X)
    assert modcache.report(fast).compiled_share == 1
    fast.second = as_a_module(plain.second, graphs.backend)
    for _ in range(3):
        torch.testing.assert_close(fast(X), plain(X))
    assert modcache.report(fast).compiled_share == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("compiled", [as_a_module, in_place, its_forward])
def test_the_modules_around_a_part_are_compiled(graphs, compiled):
    wide = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8))
    fast = wrap(model := nn.Sequential(wide, compiled(two_levels(), graphs.backend)).eval())
    with torch.enable_grad():
        for _ in range(5):
            ours, theirs = (torch.autograd.grad(one(X).sum(), model.parameters()) for one in (fast, model))
            torch.testing.assert_close(ours, theirs)
    assert modcache.report(fast).compiled_calls >= 3 and "1 is left to torch.compile" in str(reasons(fast, "eager"))
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_that_calls_a_child(graphs, fullgraph):
    apply = torch.compile(lambda layer, x: layer(x).sin(), backend=graphs.backend, fullgraph=fullgraph)
    wide = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8))
    fast = wrap(model := Forward(lambda m, x: apply(m.inner, m.wide(x)), wide=wide, inner=mlp()))
    for _ in range(12):
        torch.testing.assert_close(fast(X), model(X))
    assert modcache.report(fast).compiled_calls >= 8 and len(graphs) <= 3
    assert "calls a function that has been given to torch.compile" in str(reasons(fast, "eager"))


@pytest.mark.slow
def test_generate_with_a_compiled_forward(graphs):
    model, inputs = its_forward(language_model("llama", num_hidden_layers=1), graphs.backend), prompt(1, 5)
    expected, known = model.generate(**inputs, **GREEDY), len(graphs)
    with pytest.warns(modcache.ModcacheWarning, match="left to torch.compile"):
        results = [fast.generate(**inputs, **GREEDY) for fast in [wrap(model)] * 3]
    torch.testing.assert_close(results, [expected] * 3)
    assert len(graphs) <= known + 1


@pytest.mark.slow
def test_generate_with_a_forward_that_is_compiled_after_wrapping(graphs):
    fast, inputs = wrap(model := language_model("llama", num_hidden_layers=1)), prompt(1, 5)
    with pytest.warns(modcache.ModcacheWarning, match="left to torch.compile"):
        its_forward(fast, graphs.backend)
    torch.testing.assert_close(fast.generate(**inputs, **GREEDY), model.generate(**inputs, **GREEDY))
    assert graphs
