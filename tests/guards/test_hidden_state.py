"""State that lies in C, in a library or in a cache. Forward reads it again, or runs as Python around its children."""

import argparse
import array
import builtins
import collections
import contextvars
import ctypes
import dataclasses
import decimal
import enum
import functools
import gc
import io
import itertools
import logging
import mmap
import multiprocessing
import os
import sys
import tempfile
import threading
import types
import warnings
import weakref
from dataclasses import astuple as as_a_tuple

import numpy
import pytest
import torch
from helpers import Forward, compiled_call, forget_process_state, reasons, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.planning import tracing_process

X = torch.linspace(-1, 1, 24).reshape(3, 8)
pytestmark = pytest.mark.filterwarnings("ignore::torch_modcache.ModcacheWarning")


def scaled_by(read, **members):
    return Forward(lambda self, x: self.linear(x) * read(self), linear=nn.Linear(8, 8), **members)


def follows(model, change, wrap=wrap, share=0.9):
    """Each call is right, before and after a change that matters, and the linear layer still runs compiled."""
    fast, first = wrap(model), model(X)
    for action in (lambda: None, change):
        action()
        for _ in range(4):
            torch.testing.assert_close(fast(X), model(X))
            modcache.wait(fast)
        torch.testing.assert_close(compiled_call(fast, X, share=share), model(X))
    with pytest.raises(AssertionError):
        torch.testing.assert_close(first, model(X))
    return fast


def assign(name):
    return lambda state: setattr(state, name, 3)


def assign_item(state):
    state[0] = 3


class Settings:
    def __init__(self, gain=2):
        self.gain = gain


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: int = 2


def with_gain(thing):
    thing.gain = 2
    return thing


def cache_of(make, **options):
    return functools.lru_cache(**options)(lambda *_, **__: make())


def counter():
    numbers = itertools.count(2)
    return lambda: next(numbers)


def in_shared_memory():
    (numbers := numpy.frombuffer(mmap.mmap(-1, 8)))[0] = 2
    return numbers


class Cached:
    @functools.cache  # noqa: B019
    def settings(self):
        return Settings()


KEPT = Settings()
# How to make the state, how forward reads it, and how the program changes it.
ROWS = {
    "a cached object": (lambda: cache_of(Settings), lambda get: get().gain, lambda get: assign("gain")(get())),
    "multiprocessing.Value": (lambda: multiprocessing.Value("d", 2), lambda one: one.value, assign("value")),
    "slots through astuple": (Slotted, lambda one: dataclasses.astuple(one)[0], assign("gain")),
    "a tensor's new attribute": (lambda: torch.ones(1), lambda one: getattr(one, "gain", 2), assign("gain")),
}
SIBLINGS = {
    "a cached list": (
        lambda: cache_of(lambda: [2], maxsize=None),
        lambda get: get(1)[0],
        lambda get: assign_item(get(1)),
    ),
    "a cached method": (Cached, lambda one: one.settings().gain, lambda one: assign("gain")(one.settings())),
    "a cleared cache": (
        lambda: cache_of(counter()),
        lambda get: get(),
        lambda get: get.cache_clear(),
    ),
    "an evicted result": (
        lambda: cache_of(counter(), maxsize=1),
        lambda get: get(1, a=2),
        lambda get: get(2),
    ),
    "multiprocessing.Array": (lambda: multiprocessing.Array("d", [2]), lambda one: one[0], assign_item),
    "multiprocessing.Event": (multiprocessing.Event, lambda one: 2 + one.is_set(), lambda one: one.set()),
    "threading.Event": (threading.Event, lambda one: 2 + one.is_set(), lambda one: one.set()),
    "a lock": (threading.Lock, lambda one: 2 + one.locked(), lambda one: one.acquire()),
    "a thread": (threading.Thread, lambda one: 2 + one.daemon, assign("daemon")),
    "ctypes": (lambda: ctypes.c_int(2), lambda one: one.value, assign("value")),
    "array": (lambda: array.array("d", [2]), lambda one: one[0], assign_item),
    "bytearray": (lambda: bytearray([2]), lambda one: one[0], assign_item),
    "memoryview": (lambda: memoryview(bytearray([2])), lambda one: one[0], assign_item),
    "mmap": (lambda: mmap.mmap(-1, 1), lambda one: one[0], assign_item),
    "a file": (io.StringIO, lambda one: 2 + one.closed, lambda one: one.close()),
    "deque": (lambda: collections.deque([2]), lambda one: one[0], assign_item),
    "a view of a dict": (lambda: {0: 2}.values(), sum, lambda one: assign_item(*gc.get_referents(one))),
    "a key of a dict": (lambda: {Settings(): 1}, lambda one: [*one][0].gain, lambda one: assign("gain")(*one)),  # noqa: RUF015
    "default_factory": (
        lambda: collections.defaultdict(int),
        lambda one: 2 + (one.default_factory is None),
        lambda one: setattr(one, "default_factory", None),
    ),
    "a context variable's default": (
        lambda: contextvars.ContextVar("", default=Settings()),  # noqa: B039
        lambda one: one.get().gain,
        lambda one: assign("gain")(one.get()),
    ),
    "the class of a thread-local": (
        lambda: type("Local", (threading.local,), {"gain": 2})(),
        lambda one: one.gain,
        lambda one: assign("gain")(type(one)),
    ),
    "a proxy": (lambda: weakref.proxy(with_gain(KEPT)), lambda one: one.gain, assign("gain")),
    "a NumPy record": (lambda: numpy.zeros(1, "f,f")[0], lambda one: float(one[0]), assign_item),
    "a NumPy array's shape": (lambda: numpy.ones(6), len, lambda one: one.resize(2, 3, refcheck=False)),
    "a large NumPy array": (lambda: numpy.ones(2**18), lambda one: float(one[0]), assign_item),
    "a shared NumPy array": (in_shared_memory, lambda one: float(one[0]), assign_item),
    "a partial's attribute": (lambda: with_gain(functools.partial(abs)), lambda one: one.gain, assign("gain")),
    "a function's attribute": (lambda: with_gain(lambda: 0), lambda one: one.gain, assign("gain")),
    "an enum's attribute": (lambda: with_gain(enum.Enum("Mode", "A").A), lambda one: one.gain, assign("gain")),
    "a string's attribute": (lambda: with_gain(type("Name", (str,), {})()), lambda one: one.gain, assign("gain")),
    "a metaclass": (
        lambda: type("Meta", (type,), {"gain": 2})("Kind", (), {}),
        lambda one: one.gain,
        lambda one: assign("gain")(type(one)),
    ),
    "another __dict__": (Settings, lambda one: one.gain, lambda one: setattr(one, "__dict__", {"gain": 3})),
    "slots through another name": (Slotted, lambda one: as_a_tuple(one)[0], assign("gain")),
    "slots through asdict": (Slotted, lambda one: sum(dataclasses.asdict(one).values()), assign("gain")),
    "slots through replace": (Slotted, lambda one: dataclasses.replace(one).gain, assign("gain")),
    "slots of a module": (
        lambda: with_gain(type("Layer", (nn.Module,), {"__slots__": ("gain",)})()),
        lambda one: one.gain,
        assign("gain"),
    ),
    "equal namespaces": (
        lambda: [argparse.Namespace(a_b=2) for _ in range(2)],
        lambda two: 2 + (two[0] == two[1]),
        lambda two: assign("a_b")(two[0]),
    ),
    "namespaces that C compares": (
        lambda: [types.SimpleNamespace(a_b=2) for _ in range(2)],
        lambda two: 2 + (two[0] == two[1]),
        lambda two: assign("a_b")(two[0]),
    ),
    "a tensor's attribute": (lambda: with_gain(torch.ones(1)), lambda one: one.gain, assign("gain")),
    "all of a tensor's attributes": (lambda: torch.ones(1), lambda one: 2 + len(vars(one)), assign("other")),
    "a tensor as a number": (lambda: torch.tensor(2), lambda n: torch.tensor(data=[n]), lambda n: n.add_(1)),
    "a tensor in `new`": (lambda: torch.tensor(2), lambda n: torch.ones(1).new([n]), lambda n: n.add_(1)),
    "tensors in a ParameterList": (lambda: nn.ParameterList([torch.ones(())]), torch.tensor, lambda n: n[0].add_(1)),
    "a tensor as a size": (lambda: torch.tensor(2), lambda n: torch.ones(n).sum(), lambda n: n.add_(1)),
    "a tensor as a bound": (lambda: torch.tensor(2), lambda n: torch.ones(9)[:n].sum(), lambda n: n.add_(1)),
    "whether a tensor is shared": (lambda: torch.ones(1), lambda n: 2 + n.is_shared(), lambda n: n.share_memory_()),
}


@pytest.mark.slow
def test_with_default_options(two_threads, monkeypatch):
    """The value goes straight into the result, so that all these models share their code."""
    for make, read, change in ROWS.values():
        model = beside_a_layer(lambda self, read=read: read(self.state), state=make())
        follows(model, functools.partial(change, model.state), modcache.wrap)

    threads = beside_a_layer(lambda self: torch.get_num_threads())
    assert not forking_failures(follows(threads, lambda: torch.set_num_threads(1), modcache.wrap))

    def detach_and_differ(kept, detach=tracing_process._detach):
        detach(kept)
        torch.set_flush_denormal(True)

    monkeypatch.setattr(tracing_process, "_detach", detach_and_differ)
    model = Forward(lambda self, x: self.linear(x if self.tiny / 1e10 else -x), linear=nn.Linear(8, 8), tiny=1e-300)
    (failure,) = forking_failures(follows(model, lambda: model.linear.bias.add_(1), modcache.wrap))
    assert "another result than the program's own" in failure


def beside_a_layer(read, **members):
    return Forward(lambda self, x: (self.linear(x), read(self)), linear=nn.Linear(8, 8), **members)


def forking_failures(fast):
    return [reason for reason in reasons(fast, "miss") if "forked process" in reason]


@pytest.mark.parametrize("name", SIBLINGS)
def test_state_in_an_object(name, monkeypatch):
    monkeypatch.setenv("TORCH_MODCACHE_DYNAMO", "0")
    make, read, change = SIBLINGS[name]
    model = scaled_by(lambda self: read(self.state), state=make())
    follows(model, lambda: change(model.state))


@pytest.mark.parametrize("name", ["a cached list", "a cleared cache", "a metaclass"])
def test_state_that_dynamo_would_take_for_a_constant(name):
    make, read, change = SIBLINGS[name]

    def forward(self, x):
        x = self.linear(x)
        return (x if x.sum().item() > 0 else -x) @ x.T * read(self.state)

    follows(model := Forward(forward, linear=nn.Linear(8, 8), state=make()), lambda: change(model.state), share=0.7)


def test_a_cached_tensor_that_is_changed_behind_its_version():
    table = functools.cache(lambda: torch.ones(8))
    follows(scaled_by(lambda self: table()), lambda: table().data.add_(1))


def test_a_cached_limit_that_the_first_call_does_not_reach():
    """At a size that the plan has not seen, only the digest of the state can tell."""
    for value in (50.0, 60.0):
        forget_process_state()
        limit = functools.cache(lambda value=value: value)
        limit()
        fast = wrap(clamped(limit), dynamic=True)
        fast(x := torch.ones(int(value)))
        assert compiled_call(fast, x * 100).max() == value


def clamped(limit):
    return Forward(lambda self, x: x.clamp(max=limit()))


def test_other_callers_of_a_cache_cost_no_trace():
    square = functools.cache(lambda number: number * number)
    modcache.warmup(fast := wrap(scaled_by(lambda self: square(2))), X)
    for number in range(5):
        square(number)
        compiled_call(fast, X)
    assert modcache.report(fast).traces == 1


def test_a_shared_counter_counts_each_call_once():
    def forward(self, x):
        self.calls.value += 1
        return self.linear(x)

    fast = wrap(model := Forward(forward, linear=nn.Linear(8, 8), calls=multiprocessing.Value("i")))
    for _ in range(4):
        fast(X)
    compiled_call(fast, X)
    assert model.calls.value == 5 and any("no guard can watch" in reason for reason in reasons(fast, "eager"))


SETTINGS = {
    "torch.backends": (lambda: 2 + torch.backends.cudnn.benchmark, (torch.backends.cudnn, "benchmark", True)),
    "a function of torch's": (
        lambda: 2 + torch.__future__.get_swap_module_params_on_conversion(),
        (torch.__future__, "_swap_module_params_on_conversion", True),
    ),
    "a variable": (lambda: len(sys.argv), (sys, "argv", [""] * 99)),
    "a builtin": (lambda: GAIN, (builtins, "GAIN", 3)),  # noqa: F821
    "a library's class": (lambda: getattr(nn.Linear, "gain", 2), (nn.Linear, "gain", 3)),
    "tempfile": (lambda: len(tempfile.gettempdir()), (tempfile, "tempdir", "/" * 99)),
    "decimal": (lambda: decimal.getcontext().prec, (decimal.getcontext(), "prec", 5)),
    "decimal arithmetic": (lambda: float(decimal.Decimal(1) / 3), (decimal.getcontext(), "prec", 1)),
    "the thread": (lambda: len(threading.current_thread().name), (threading.main_thread(), "name", "?")),
    "logging": (lambda: 2 + logging.getLogger("a").isEnabledFor(50), (logging.getLogger("a"), "disabled", True)),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_of_a_library(name, monkeypatch):
    monkeypatch.setattr(builtins, "GAIN", 2, raising=False)
    read, change = SETTINGS[name]
    follows(scaled_by(lambda self: read()), lambda: monkeypatch.setattr(*change, raising=False))


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def test_a_warning_that_becomes_an_error():
    model = scaled_by(lambda self: warnings.warn("mind the gap", stacklevel=1) or 2)
    with warnings.catch_warnings():
        warnings.resetwarnings()
        warnings.simplefilter("ignore")
        modcache.warmup(fast := wrap(model), X)
        assert modcache.report(fast).compiled_share == 1
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(UserWarning, match="gap"):
            fast(X)
    with pytest.warns(UserWarning, match="gap") as caught:
        for _ in range(4):
            fast(X)
        compiled_call(fast, X, share=0.85)
    assert sum("gap" in str(warning.message) for warning in caught) == 5


def test_the_process_id():
    fast = wrap(model := scaled_by(lambda self: os.getpid() % 2))
    modcache.warmup(fast, X)
    torch.testing.assert_close(compiled_call(fast, X, share=0.85), model(X))
    assert any("getpid" in reason for reason in reasons(fast, "eager"))


@pytest.mark.parametrize("name", ["gain", "_gain"])
def test_an_inputs_own_attribute(name):
    model = Forward(lambda self, x: self.linear(x + 0) * getattr(x, name, 1), linear=nn.Linear(8, 8))
    modcache.warmup(fast := wrap(model), x := X.clone())
    for gain in (1, 1, 2, 3):
        setattr(x, name, gain)
        torch.testing.assert_close(fast(x), model(x))
    torch.testing.assert_close(compiled_call(fast, x, share=0.85), model(x))


def test_an_attribute_that_forward_gives_its_input():
    def forward(self, x):
        x._was_seen = True
        return self.linear(x + 0)

    fast = wrap(Forward(forward, linear=nn.Linear(8, 8)))
    for call in (fast, fast, fast, functools.partial(compiled_call, fast, share=0.9)):
        call(x := X.clone())
        assert x._was_seen


def test_an_attribute_that_forward_never_reads_costs_nothing():
    modcache.warmup(fast := wrap(model := nn.Linear(8, 8), strict=True), x := with_gain(X.clone()))
    torch.testing.assert_close(compiled_call(fast, x), model(x))
