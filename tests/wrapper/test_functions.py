"""`wrap` of a function, and as a decorator."""

import pickle

import torch
from helpers import DEFAULT_OPTIONS, assert_compiled, check, compiled_call, mlp, wrap
from torch import nn

import torch_modcache as modcache

X = torch.linspace(-1, 1, 24).reshape(3, 8)
GAIN = 2


def scaled_sine(x, *, offset=0):
    """Its docstring."""
    return x.sin() * GAIN + offset


def test_a_function(monkeypatch):
    check(fast := wrap(scaled_sine, strict=True), scaled_sine, X, offset=1)
    monkeypatch.setitem(globals(), "GAIN", 3)
    check(fast, scaled_sine, X, offset=1)
    assert (fast.__name__, fast.__doc__) == ("scaled_sine", "Its docstring.")
    check(pickle.loads(pickle.dumps(fast)), scaled_sine, X)


@torch.enable_grad()
def test_a_decorator_on_a_function_that_uses_a_model():
    model = mlp()

    @modcache.wrap(strict=True, **DEFAULT_OPTIONS)
    def loss(x, target):
        return (model(x) - target).square().mean()

    for _ in range(3):
        gradients = [torch.autograd.grad(run(X, X[:, :4]), model.parameters()) for run in (loss, loss.__wrapped__)]
        torch.testing.assert_close(*gradients)
        model[0].weight.data += 0.1
    assert modcache.report(loss).compiled_calls == 2
    assert_compiled(loss)


def test_a_decorator_on_a_method_keeps_its_objects_apart():
    class Service:
        def __init__(self):
            self.model = mlp()

        @modcache.wrap(strict=True, **DEFAULT_OPTIONS)
        def predict(self, x):
            return self.model(x).softmax(1)

    services = [Service(), Service()]
    for service in services * 3:
        torch.testing.assert_close(service.predict(X), service.model(X).softmax(1))
    assert modcache.report(Service.predict).compiled_calls >= 3
    assert_compiled(Service.predict)


def test_a_bare_decorator():
    @modcache.wrap
    def normalized(x):
        return x / x.norm(dim=1, keepdim=True)

    modcache.warmup(normalized, X)
    torch.testing.assert_close(compiled_call(normalized, X), nn.functional.normalize(X))


class Scorer:
    """It takes texts, and holds its model further down."""

    def __init__(self):
        self.models = {"scores": mlp()}

    def __call__(self, text):
        return self.models["scores"](torch.tensor([[float(ord(letter)) for letter in text.ljust(8)]])).tolist()


def test_an_object_that_takes_texts_has_its_model_compiled():
    fast = wrap(plain := Scorer(), strict=True)
    for text in ("one", "two", "three", "four"):
        torch.testing.assert_close(fast(text), plain(text), atol=1e-4, rtol=1e-4)
    assert modcache.report(fast).compiled_calls == 2
    assert_compiled(fast, 0.9)
