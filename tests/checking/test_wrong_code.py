"""Code is compared with torch before it answers. The back ends here are wrong on purpose, each in one way."""

import copy
import dataclasses

import pytest
import torch
from helpers import Forward, check, compiled_call, counts, forget_process_state, mlp, own_warnings, reasons, stack, wrap
from torch import nn

import torch_modcache as modcache
from torch_modcache.backends import Code, Interpreter
from torch_modcache.backends.eager import EagerBackend
from torch_modcache.capture import capture
from torch_modcache.checking.tolerance import find_difference
from torch_modcache.native.lowering import lower as lowering
from torch_modcache.passes import cut
from torch_modcache.planning import bindings, verify
from torch_modcache.wrapper.module import dispatcher_of

aten = torch.ops.aten
X = torch.linspace(-1, 1, 24).reshape(3, 8)


class Faulty(EagerBackend):
    """Computes some operators with the given functions. Each cautious build is right, or has the same fault."""

    name = "faulty"

    def __init__(self, versions, cautious=(), is_wrong=True):
        self.versions, self.cautious, self.is_wrong = versions, cautious, is_wrong
        self.runs = 0

    def cautious_builds(self):
        return [Faulty(self.versions, is_wrong=not is_right) for is_right in self.cautious]

    def compile(self, graph, device, examples):
        return Code(b"wrong" if self.is_wrong else b"right")

    def load(self, data, graph, device):
        versions, interpreter = self.versions if data == b"wrong" else {}, Interpreter(graph)

        def run(arguments):
            self.runs += 1
            return interpreter(arguments, lambda op, args, kwargs: versions.get(op, op)(*args, **kwargs))

        return run


def faulty(versions, cautious=()):
    modcache.register_backend(backend := Faulty(versions, cautious))
    return backend


def nan_at_empty_rows(scores, dim, *_):
    return scores.softmax(dim)


def variance_by_squares(x, *_, **__):
    return (x.square().mean(1) - x.mean(1).square()) * 8 / 7


FAULTS = {
    "value": (lambda m, x: x.sin(), {aten.sin.default: lambda x: x.sin() * 1.001}),
    "integer": (lambda m, x: x.argmax(1), {aten.argmax.default: lambda x, dim: x.argmax(dim).flip(0)}),
    "tiny values": (lambda m, x: x.expm1(), {aten.expm1.default: lambda x: x.exp() - 1}),
    "large values": (lambda m, x: x.asinh(), {aten.asinh.default: lambda x: x.clamp(-1e4, 1e4).asinh()}),
    "an offset": (lambda m, x: x.var(1), {aten.var.correction: variance_by_squares}),
    "zeros": (lambda m, x: x.abs().sum(1) > 0, {aten.abs.default: lambda x: x.abs() + 1e-30}),
    "several threads": (lambda m, x: x.cos(), {aten.cos.default: lambda x: x.cos() * min(torch.get_num_threads(), 2)}),
    "one thread": (lambda m, x: x.cos(), {aten.cos.default: lambda x: x.cos() * (torch.get_num_threads() > 1)}),
    "NaN": (lambda m, x: x.relu(), {aten.relu.default: lambda x: torch.where(x > 0, x, 0)}),
    "infinity": (lambda m, x: x.tanh(), {aten.tanh.default: lambda x: x.sinh() / x.cosh()}),
    "ties": (lambda m, x: x.argmax(1), {aten.argmax.default: lambda x, dim: 7 - x.flip(1).argmax(dim)}),
    "empty rows": (lambda m, x: aten._safe_softmax(x, -1), {aten._safe_softmax.default: nan_at_empty_rows}),
    "a weight's memory": (lambda m, x: m.weight + 0, {aten.add.Tensor: lambda x, _: x}),
    "an input's memory": (lambda m, x: x.clone(), {aten.clone.default: lambda x: x}),
    "a changed input": (lambda m, x: x.neg(), {aten.neg.default: lambda x: x.neg_().clone()}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_code_never_answers_and_warns_once(fault):
    forward, versions = FAULTS[fault]
    fast = wrap(model := Forward(forward, weight=nn.Parameter(torch.ones(4))), backend=faulty(versions).name)
    with pytest.warns(modcache.ModcacheWarning, match="failed the comparison with torch") as caught:
        for _ in range(3):
            assert torch.equal(fast(X.clone()), model(X))
    assert len(own_warnings(caught)) == 1 and modcache.report(fast).compiled_calls == 0


def test_wrong_code_is_rebuilt_and_a_warm_start_checks_nothing():
    forward, versions = FAULTS["value"]
    backend, model = faulty(versions, cautious=[False, True]), Forward(forward)
    check(fast := wrap(model, backend=backend.name, strict=True), model, X)
    assert "result 0" in reasons(fast, "rebuilt")[0]
    forget_process_state()
    backend.runs = 0
    check(fast := wrap(model, backend=backend.name, strict=True), model, X)
    assert counts(fast) == (0, 0) and backend.runs == 1


def test_a_verdict_against_code_is_cached_and_raises_if_strict():
    forward, versions = FAULTS["value"]
    backend = faulty(versions, cautious=[False])
    for _ in range(2):
        forget_process_state()
        backend.runs = 0
        with pytest.raises(modcache.CompileError, match="failed the comparison"):
            wrap(Forward(forward), backend=backend.name, strict=True)(X)
    assert backend.runs == 0


def is_never_generated(x):
    return (x.abs() > 200) & (x.abs() < 500)


WRONG_FOR_LARGE_VALUES = {aten.sin.default: lambda x: torch.where(is_never_generated(x), x.cos(), x.sin())}


def test_a_fault_that_only_the_users_values_show_leads_to_a_rebuild():
    model, backend = Forward(lambda m, x: x.sin()), faulty(WRONG_FOR_LARGE_VALUES, cautious=[True])
    for work in [(1, 2), (0, 0)]:
        forget_process_state()
        modcache.warmup(fast := wrap(model, backend=backend.name, strict=True), X * 1000)
        assert torch.equal(compiled_call(fast, X * 1000), model(X * 1000)) and counts(fast) == work


def test_dynamic_code_is_tried_at_other_sizes():
    backend = faulty({aten.sin.default: lambda x: x.sin() * (len(x) > 3)}, cautious=[True])
    fast = wrap(model := Forward(lambda m, x: x.sin()), backend=backend.name, strict=True)
    for rows in (20, 30, 2):
        check(fast, model, torch.randn(rows, 8))
    assert "at sizes [2]" in reasons(fast, "rebuilt")[0]


LARGE = torch.randn(300, 256)


def codes_of(fast):
    return [one.code for one in dispatcher_of(fast).session.uses.in_last_call[""].sized.schedule.subgraphs]


@pytest.mark.parametrize(
    ("x", "options", "samples"),
    [(X, {}, 9), (LARGE, {}, 0), (LARGE, {"dynamic": True}, 1), (LARGE, {"check": True}, 9)],
    ids=["small", "large", "large with symbols", "large with check"],
)
def test_only_large_programs_are_spared_generated_inputs(x, options, samples):
    check(fast := wrap(model := Forward(lambda m, x: x.sin()), **options), model, x)
    (code,) = codes_of(fast)
    assert code.found.code.verdict.samples == samples and code.found.code.verdict.agreed_in_a_call
    code.complete_trials()
    assert code.found.code.verdict.samples >= 9 and not code.found.code.verdict.lacks_trials


@pytest.fixture
def lowered_as(monkeypatch):
    """Makes the first program of a graph with one operator that of another."""

    def replace(name, other):
        def lower(graph, examples, frozen=(), plainly=False):
            nodes = [node._replace(operator=node.operator.replace(name, other)) for node in graph.nodes]
            return usual(graph if plainly else dataclasses.replace(graph, nodes=nodes), examples, frozen, plainly)

        usual = lowering.lower
        monkeypatch.setattr(lowering, "lower", lower)

    return replace


def test_a_wrong_program_that_had_no_trials_never_answers(lowered_as):
    lowered_as("sin", "cos")
    fast = wrap(model := Forward(lambda m, x: x.sin()), strict=True)
    for _ in range(3):
        torch.testing.assert_close(fast(LARGE), model(LARGE))
        modcache.wait(fast)
    assert reasons(fast, "rebuilt") and modcache.report(fast).compiled_calls
    assert modcache.report(fast).torch_operators == ["aten.sin.default"]


def test_trials_that_are_made_up_for_find_what_the_first_call_did_not(lowered_as):
    lowered_as("abs", "relu")
    check(fast := wrap(model := Forward(lambda m, x: x.abs()), strict=True), model, LARGE.abs())
    codes_of(fast)[0].complete_trials()
    modcache.wait(fast)
    torch.testing.assert_close(fast(LARGE), model(LARGE))
    assert "ordinary values" in reasons(fast, "rebuilt")[0] and modcache.report(fast).compiled_calls == 2


@torch.enable_grad()
def test_a_wrong_backward_step_is_rebuilt():
    backend = faulty({aten.threshold_backward.default: lambda gradient, *_: gradient * 1}, cautious=[True])
    fast = wrap(copy.deepcopy(plain := mlp()), backend=backend.name, strict=True)
    for module in (plain, fast) * 3:
        module(X).sin().sum().backward()
    torch.testing.assert_close(*([weight.grad for weight in one.parameters()] for one in (fast, plain)))
    assert modcache.report(fast).compiled_calls == 2 and len(reasons(fast, "rebuilt")) == 1


def differs_when_traced(name):
    def forward(self, x):
        is_traced = type(x) is not torch.Tensor
        return {
            "gradient": lambda: x * self.weight + (x * self.weight - (x * self.weight).detach()) * is_traced,
            "missing gradient": lambda: x * self.weight + (self.other.detach() if is_traced else self.other) * 0,
            "memory": lambda: (x.clone() if is_traced else x.view(3, 8), x * self.weight),
        }[name]()

    return Forward(forward, weight=nn.Parameter(torch.ones(8)), other=nn.Parameter(torch.ones(8)))


@pytest.mark.parametrize(
    ("name", "message"),
    [("gradient", "gradient of model.weight"), ("missing gradient", "model.other gets a"), ("memory", "shares memory")],
)
@torch.enable_grad()
def test_a_trace_that_differs_from_eager_is_never_used(name, message):
    fast = wrap(model := differs_when_traced(name))
    with pytest.warns(modcache.ModcacheWarning, match=message):
        for _ in range(3):
            fast(X)
    assert modcache.report(fast).compiled_calls == 0 and model.weight.grad is None


def test_check_compares_every_call_and_repeats_no_effect():
    def forward(self, x):
        return self.drop(x).sin() + self.steps.add_(1)

    plain = Forward(forward, drop=nn.Dropout(0.5), steps=nn.Buffer(torch.zeros(())))
    fast = wrap(copy.deepcopy(plain), backend=faulty(WRONG_FOR_LARGE_VALUES).name, check=True)
    for seed in range(3):
        results = [(torch.manual_seed(seed) and module(X), torch.rand(1)) for module in (fast, plain)]
        torch.testing.assert_close(*results)
    assert modcache.report(fast).compiled_calls == 2
    with pytest.raises(modcache.CheckError, match="result 0 differs in value"):
        fast(X * 1000)
    assert fast.steps == 3


@torch.enable_grad()
def test_check_covers_gradients():
    backend = faulty({aten.cos.default: lambda x: torch.where(is_never_generated(x), x.sin(), x.cos())})
    model = Forward(lambda m, x: (x * m.weight).sin(), weight=nn.Parameter(torch.ones(8)))
    fast = wrap(model, backend=backend.name, check=True)
    for _ in range(2):
        fast(X).sum().backward()
    with pytest.raises(modcache.CheckError, match=r"gradient of model\.weight"):
        fast(X * 1000)


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([1.00005, 1e-5], [1.0, 0.0], True),
        ([1.001], [1.0], False),
        ([0.0], [1e-9], False),
        ([-1e9, 1.5, 1.0, 1.0], [-1e9, 1.0, 1.0, 1.0], False),
        ([torch.nan, torch.inf], [torch.nan, torch.inf], True),
        ([0.0], [torch.nan], False),
        ([10**6 + 1], [10**6], False),
    ],
)
def test_the_tolerance_rule(actual, expected, agrees):
    difference = find_difference({"it": torch.tensor(actual)}, [("it", torch.tensor(expected))], None, 1e-4)
    assert (difference is None) == agrees


def test_rounding_that_a_later_operator_magnifies_is_no_fault():
    backend = faulty({aten.sin.default: lambda x: x.sin() * (1 + 2e-7)})
    model = Forward(lambda m, x: ((x.sin() * 1e6).floor(), (x.sin() + 1000) - 1000))
    modcache.warmup(fast := wrap(model, backend=backend.name, strict=True), X)
    compiled_call(fast, X)


@pytest.mark.parametrize(
    "place",
    [
        (capture, "split"),
        (capture, "generalize"),
        (cut.Cutter, "cut"),
        (verify, "behaviour_of"),
        (bindings, "sized_plan_for"),
    ],
)
def test_no_failure_of_ours_reaches_the_caller_unless_strict(place, monkeypatch):
    monkeypatch.setattr(*place, lambda *args, **kwargs: 1 / 0)
    fast = wrap(model := stack())
    with pytest.warns(modcache.ModcacheWarning, match="ZeroDivisionError"):
        for _ in range(2):
            assert torch.equal(fast(X), model(X))
    with pytest.raises(modcache.CaptureError, match="ZeroDivisionError"):
        wrap(model, strict=True)(X)


def test_a_call_on_eager_kernels_alone_is_not_counted_as_compiled():
    fast = wrap(Forward(lambda m, x: torch.rand(3)))
    for _ in range(3):
        fast(X)
    assert (modcache.report(fast).compiled_calls, modcache.report(fast).eager_calls) == (0, 3)


def test_a_few_elements_that_rounding_may_have_moved_at_an_offset_cost_no_rebuild():
    def off_at_one_place(x):
        result = x.neg()
        result[0] += x.min() > 900
        return result

    fast = wrap(model := Forward(lambda m, x: x.neg()), backend=faulty({aten.neg.default: off_at_one_place}).name)
    check(fast, model, torch.randn(100))
