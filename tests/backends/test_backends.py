"""Choosing a back end, back ends that misbehave, and the ones that need no C++ compiler."""

import plugins
import pytest
import torch
from helpers import Forward, check, compiled_call, counts, forget_process_state, mlp, own_warnings, reasons, stack, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends import BaseBackend, Code, Interpreter, find_backend
from torch_modcache.backends.base import with_defaults
from torch_modcache.backends.eager import EagerBackend
from torch_modcache.backends.inductor.checks import InvalidInputError, checked_module, raising_on_invalid
from torch_modcache.demo.examples import load_example
from torch_modcache.symbolic.symbols import SymbolicWorld

X = torch.linspace(-1, 1, 24).reshape(3, 8)
needs_torchscript = pytest.mark.skipif(bool(find_backend("torchscript").unavailable("cpu")), reason="no TorchScript")


def registered(**methods):
    modcache.register_backend(type("<locals>.Custom", (EagerBackend,), {"name": "custom", **methods})())
    return "custom"


def fails(*args):
    raise RuntimeError("out of ideas")


def test_failed_compile_runs_eagerly_with_one_warning_or_raises_if_strict():
    fast = wrap(model := stack(), backend=registered(compile=fails))
    with pytest.warns(modcache.ModcacheWarning, match="out of ideas") as caught:
        for _ in range(3):
            torch.testing.assert_close(fast(X), model(X))
    assert len(own_warnings(caught)) == 1 and modcache.report(fast).compiled_calls == 0
    strict = wrap(model, backend="custom", strict=True)
    for _ in range(2):
        with pytest.raises(modcache.CompileError, match="out of ideas"):
            strict(X)


@pytest.mark.parametrize("function", [fails, lambda arguments: [torch.ones(1)], lambda arguments: []])
def test_code_that_fails_at_run_time_leaves_each_effect_once(function):
    model = Forward(lambda self, x: x * self.steps.add_(1), steps=nn.Buffer(torch.zeros(())))
    fast = wrap(model, backend=registered(load=lambda *_: function))
    with pytest.warns(modcache.ModcacheWarning, match="its code failed"):
        for steps in (1, 2, 3):
            torch.testing.assert_close(fast(X), X * steps)


def test_outputs_with_other_strides_are_put_right():
    def load(self, data, graph, device):
        run = Interpreter(graph)

        def transposing(arguments):
            assert all(argument.is_contiguous() for argument in arguments)
            return [output.t().contiguous().t() for output in run(arguments)]

        return transposing

    check(fast := wrap(model := stack(), backend=registered(load=load)), model, X)
    assert fast(X).is_contiguous()


def test_sizes_that_the_code_did_not_allow_for_get_code_of_their_own():
    ran = []

    def build(self, graph, device, examples):
        conditions = [["<" if size < 5 else ">=", name, 5] for name, size in examples.items()]
        return Code(str(conditions).encode(), conditions)

    def load(self, data, graph, device):
        return lambda arguments: ran.append((len(arguments[-1]), data)) or Interpreter(graph)(arguments)

    model = Forward(lambda self, x: x * 2)
    for work in [(2, 3), (0, 0)]:
        forget_process_state()
        fast = wrap(model, backend=registered(load=load, compile=build))
        for size in (2, 3, 9, 4, 20):
            check(fast, model, torch.ones(size))
        assert counts(fast) == work
    assert all((b">=" in data) == (size >= 5) for size, data in ran) and {9, 20} <= dict(ran).keys()


def test_back_end_by_device_and_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1")
    points = "[torch_modcache.backends]\nplugged = torch_modcache.backends.eager:EagerBackend"
    (tmp_path / "extra-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    check(wrap(model := mlp(), backend={"cpu": "plugged"}), model, X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "used"), [("auto", "native"), pytest.param("torchscript", "torchscript", marks=needs_torchscript)]
)
def test_cold_and_warm_starts_with_no_compiler(monkeypatch, tmp_path, asked, used):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    model, _ = load_example(None)
    for start in ("cold", "warm"):
        forget_process_state()
        fast = wrap(model, backend=asked, strict=True)
        for length in (5, 6, 30):
            check(fast, model, torch.randint(100, (2, length)), backend=used)
        assert (counts(fast) == (0, 0)) == (start == "warm")


@needs_torchscript
def test_torchscript_returns_fresh_tensors():
    model = Forward(lambda self, x: (torch.zeros(2, dtype=torch.bfloat16), x + 1, x + 1, x.clamp(max=float("inf"))))
    check(fast := wrap(model, backend="torchscript", strict=True), model, X)
    for output in compiled_call(fast, X):
        output.add_(1)
    check(fast, model, X)


def put(x, index):
    x = x.clone()
    x[:, index] = 1
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: nn.functional.embedding(index, x),
        lambda x, index: x[index],
        lambda x, index: x[:, index],
        lambda x, index: x.index_select(1, index),
        lambda x, index: x.gather(0, index[None]),
        lambda x, index: x.scatter(1, index[None], 1.0),
        lambda x, index: x.scatter_add(1, index[None], x),
        lambda x, index: x.index_add(0, index, x[:2]),
        lambda x, index: x.index_copy(0, index, x[:2]),
        lambda x, index: x.index_fill(0, index, 1),
        lambda x, index: x.take(index),
        lambda x, index: x[0, :2].long() // index,
        lambda x, index: 7 % index,
        lambda x, index: nn.functional.one_hot(index, 3),
        put,
    ],
)
def test_checks_refuse_just_what_eager_refuses(function):
    def load(self, data, graph, device):
        module, _ = checked_module(graph, SymbolicWorld({}))
        run = raising_on_invalid(lambda arguments: module(*arguments), graph)

        def logged(arguments):
            try:
                return run(arguments)
            except InvalidInputError:
                refused.append(True)
                raise

        return logged

    fast = wrap(model := Forward(lambda self, *args: function(*args)), backend=registered(load=load), strict=True)
    fast(X, torch.tensor([1, 2]))
    for value in (-100, -4, -3, -1, 0, 2, 3, 8, 24):
        refused, index = [], torch.tensor([1, value])
        try:
            expected = model(X, index)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                fast(X, index)
            assert refused
        else:
            torch.testing.assert_close(compiled_call(fast, X, index, share=0.95), expected)


def test_a_subclass_of_the_base_needs_three_members():
    class Least(BaseBackend):
        name = "least"

        def compile(self, graph, device, examples):
            return Code(b"", notes=["built with nothing"])

        def load(self, data, graph, device):
            return Interpreter(graph)

    modcache.register_backend(Least())
    check(fast := wrap(model := stack(), backend="least", freeze=True, strict=True), model, torch.ones(2, 8))
    assert {part.backend for part in modcache.report(fast).subgraphs} == {"least"}
    assert set(reasons(fast, "build")) == {"built with nothing"}


def test_a_back_end_with_only_the_protocols_members_gets_the_defaults():
    class Frozen(plugins.Isolated):
        def compile_frozen(self, graph, device, examples, positions):
            return Code(bytes(positions))

    plain, frozen = with_defaults(plugins.Isolated()), with_defaults(Frozen())
    assert (plain.isolated, plain.concurrent, plain.freezes, plain.embeds_weights) == (True, False, False, False)
    assert (plain.cautious_builds(), plain.without_files(), plain.implementation) == ([], None, plugins.Isolated)
    assert frozen.freezes and frozen.compile_frozen(None, "cpu", {}, [1, 2]).data == b"\1\2"
