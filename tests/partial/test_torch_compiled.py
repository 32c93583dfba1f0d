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


@pytest.mark.slow
def test_generate_with_a_compiled_forward(graphs):
    model, inputs = its_forward(language_model("llama", num_hidden_layers=1), graphs.backend), prompt(1, 5)
    expected, known = model.generate(**inputs, **GREEDY), len(graphs)
    with pytest.warns(modcache.ModcacheWarning, match="left to torch.compile"):
        results = [fast.generate(**inputs, **GREEDY) for fast in [wrap(model)] * 3]
    torch.testing.assert_close(results, [expected] * 3)
    assert len(graphs) <= known + 1
