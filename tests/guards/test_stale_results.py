"""Whatever forward reads may change. The reference is always the plain model."""

import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import threading
import types
import weakref
from collections import OrderedDict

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

SCALE = 2.0
UNRELATED = 0
X = torch.linspace(-1, 1, 24).reshape(3, 8)


def helper(x):
    return x * SCALE


class Holder:
    factor = 2.0

    def __init__(self, value=2.0):
        self.value = value

    @property
    def doubled(self):
        return self.value * 2

    @staticmethod
    def static(x):
        return x * 2


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 2.0


class Mode(enum.Enum):
    TWO = 2.0
    THREE = 3.0


def attribute(monkeypatch):
    model = Forward(lambda self, x: x * self.scale, scale=2.0)
    return model, lambda value: setattr(model, "scale", value)


def computed_attribute_name(monkeypatch):
    model = Forward(lambda self, x: x * getattr(self, f"scale_{x.ndim}"), scale_2=2.0)
    return model, lambda value: setattr(model, "scale_2", value)


def attribute_that_appears(monkeypatch):
    model = Forward(lambda self, x: x * getattr(self, "extra", 2.0))
    return model, lambda value: setattr(model, "extra", value) if value != 2 else delattr(model, "extra")


def nested_object(monkeypatch):
    model = Forward(lambda self, x: x * self.config.inner.doubled, config=types.SimpleNamespace(inner=Holder()))
    return model, lambda value: setattr(model.config.inner, "value", value)


def slot(monkeypatch):
    model = Forward(lambda self, x: x * self.config.value, config=Slotted())
    return model, lambda value: setattr(model.config, "value", value)


def class_attribute(monkeypatch):
    model = Forward(lambda self, x: x * self.config.factor, config=Holder())
    return model, lambda value: monkeypatch.setattr(Holder, "factor", value)


def list_in_dict(monkeypatch):
    model = Forward(lambda self, x: x * self.table["a"][1], table={"a": [0, 2.0]})
    return model, lambda value: model.table["a"].__setitem__(1, value)


def set_membership(monkeypatch):
    model = Forward(lambda self, x: x * (3 if "on" in self.flags else 2), flags=set())
    return model, lambda value: model.flags.add("on") if value == 3 else model.flags.clear()


def dict_order(monkeypatch):
    model = Forward(lambda self, x: x * next(iter(self.table.values())), table=OrderedDict([(2.0, 2.0), (3.0, 3.0)]))
    return model, lambda value: model.table.move_to_end(value, last=False)


def numpy_array(monkeypatch):
    model = Forward(lambda self, x: x * float(self.array[0]), array=numpy.array([2.0]))
    return model, lambda value: model.array.fill(value)


def enum_member(monkeypatch):
    model = Forward(lambda self, x: x * self.mode.value, mode=Mode.TWO)
    return model, lambda value: setattr(model, "mode", Mode(value))


def global_of_helper(monkeypatch):
    return Forward(lambda self, x: helper(x)), lambda value: monkeypatch.setitem(globals(), "SCALE", value)


def closure_cell(monkeypatch):
    scale = 2.0

    def change(value):
        nonlocal scale
        scale = value

    return Forward(lambda self, x: x * scale), change


def default_argument(monkeypatch):
    def function(self, x, scale=2.0):
        return x * scale

    return Forward(function), lambda value: setattr(function, "__defaults__", (value,))


def method(monkeypatch):
    versions = {2.0: vars(Holder)["static"], 3.0: staticmethod(lambda x: x * 3)}
    model = Forward(lambda self, x: self.holder.static(x), holder=Holder())
    return model, lambda value: monkeypatch.setattr(Holder, "static", versions[value])


def reloaded_code(monkeypatch):
    def function(self, x):
        return x * 2

    codes = {2.0: function.__code__}
    codes[3.0] = function.__code__.replace(co_consts=tuple(3 if c == 2 else c for c in function.__code__.co_consts))
    return Forward(function), lambda value: setattr(function, "__code__", codes[value])


def forward_of_child(monkeypatch):
    model = mlp()
    return model, lambda value: setattr(model[1], "forward", torch.tanh) if value == 3 else delattr(model[1], "forward")


def patched_torch_function(monkeypatch):
    versions = {2.0: nn.functional.relu, 3.0: lambda x, inplace: x * 3}
    return mlp(), lambda value: monkeypatch.setattr(nn.functional, "relu", versions[value])


def torch_function_swapped_for_another(monkeypatch):
    versions = {2.0: torch.sin, 3.0: torch.cos}
    return Forward(lambda self, x: torch.sin(x)), lambda value: monkeypatch.setattr(torch, "sin", versions[value])


def argument_of_a_decorator(monkeypatch):
    model = Forward(None, weight=torch.randn(8, 8))

    def change(value):
        model.function = torch.autocast("cpu", enabled=value == 3)(lambda self, x: (x @ self.weight).float())

    change(2.0)
    return model, change


def setting_of_torch_module(monkeypatch):
    model = nn.Sequential(nn.LeakyReLU(2.0))
    return model, lambda value: setattr(model[0], "negative_slope", value)


def partial(monkeypatch):
    model = Forward(lambda self, x: self.scaled(x), scaled=functools.partial(torch.mul, other=2.0))
    return model, lambda value: model.scaled.keywords.update(other=value)


def environment_variable(monkeypatch):
    import os

    monkeypatch.setenv("MODEL_SCALE", "2.0")
    model = Forward(lambda self, x: x * float(os.getenv("MODEL_SCALE")))
    return model, lambda value: monkeypatch.setenv("MODEL_SCALE", str(value))


def context_variable(monkeypatch):
    variable = contextvars.ContextVar("scale")
    variable.set(2.0)
    return Forward(lambda self, x: x * variable.get()), variable.set


def thread_local(monkeypatch):
    local = threading.local()
    local.scale = 2.0
    return Forward(lambda self, x: x * local.scale), lambda value: setattr(local, "scale", value)


def constant_from_list(monkeypatch):
    model = Forward(lambda self, x: x * torch.tensor(self.values), values=[2.0] * 8)
    return model, lambda value: model.values.__setitem__(3, value)


CHANGES = [
    *(attribute, computed_attribute_name, attribute_that_appears, nested_object, slot, class_attribute, list_in_dict),
    *(set_membership, dict_order, numpy_array, enum_member, global_of_helper, closure_cell, default_argument, method),
    *(reloaded_code, forward_of_child, patched_torch_function, setting_of_torch_module, partial, environment_variable),
    *(context_variable, thread_local, constant_from_list, torch_function_swapped_for_another, argument_of_a_decorator),
]


@pytest.mark.parametrize("make", CHANGES)
def test_change_between_calls_shows_and_changing_back_is_a_hit(make, monkeypatch):
    model, change = make(monkeypatch)
    fast = wrap(model)
    check(fast, model, X)
    original = model(X)
    change(3.0)
    assert not torch.equal(model(X), original)
    check(fast, model, X)
    work = counts(fast)
    change(2.0)
    torch.testing.assert_close(compiled_call(fast, X), original)
    assert counts(fast) == work


@pytest.mark.parametrize("make", CHANGES)
def test_change_between_runs_shows_and_changing_back_is_a_hit(make, monkeypatch):
    model, change = make(monkeypatch)
    for value, traces in [(None, 1), (3.0, 1), (2.0, 0)]:
        forget_process_state()
        if value:
            change(value)
        fast = wrap(model)
        check(fast, model, X)
        assert modcache.report(fast).traces == traces


def test_miss_names_what_changed_and_keeps_its_value_secret(cache):
    model = Forward(lambda self, x: x * len(self.token), token="hunter2-one")
    fast = wrap(model)
    check(fast, model, X)
    model.token = "hunter2-three"
    check(fast, model, X)
    assert "changed: model.token" in reasons(fast, "miss")
    stored = b"".join(path.read_bytes() for path in cache.iterdir() if path.is_file())
    assert b"hunter2" not in stored and "hunter2" not in repr(modcache.report(fast))


def test_changes_that_forward_cannot_read_cost_nothing(monkeypatch):
    model = Forward(lambda self, x: helper(x))
    fast = wrap(model)
    check(fast, model, X)
    for step in range(3):
        monkeypatch.setitem(globals(), "UNRELATED", step)
        model.note_for_the_log = step
        compiled_call(fast, X)
    assert counts(fast) == (1, 1)


def test_value_that_only_a_file_holds_is_noticed_between_runs(tmp_path):
    for text in ("2.0", "3.0"):
        (tmp_path / "scale").write_text(text)
        read = functools.cache(lambda: float((tmp_path / "scale").read_text()))
        model = Forward(lambda self, x, read=read: x * read())
        forget_process_state()
        check(wrap(model), model, X)


def test_value_that_changes_on_every_call_ends_in_eager():
    model = Forward(lambda self, x: x * self.scale, scale=0)
    fast = wrap(model)
    with pytest.warns(modcache.ModcacheWarning, match="as a tensor") as caught:
        for model.scale in range(40):
            torch.testing.assert_close(fast(X), model(X))
    assert len(own_warnings(caught)) == 1 and modcache.report(fast).traces == 16


def test_notebook_cell_redefined_and_run_in_a_new_kernel():
    def run_cell(constant, cell):
        namespace = {"__name__": "__main__", "nn": nn}
        source = f"class Net(nn.Module):\n    def forward(self, x):\n        return x * {constant}"
        exec(compile(source, f"/tmp/ipykernel_{cell}/{cell}.py", "exec"), namespace)
        model = namespace["Net"]()
        fast = wrap(model)
        check(fast, model, X)
        return fast

    assert counts(run_cell(2, cell=1)) == (1, 1)
    redefined = run_cell(3, cell=2)
    assert counts(redefined) == (1, 1) and "changed: Net.forward" in reasons(redefined, "miss")
    forget_process_state()
    assert counts(run_cell(3, cell=7)) == (0, 0)


def optimizer_step(model):
    with torch.enable_grad():
        model(X).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


@pytest.mark.parametrize(
    "update",
    [
        lambda model: model.load_state_dict(stack().state_dict()),
        lambda model: model.load_state_dict(stack().state_dict(), assign=True),
        optimizer_step,
        lambda model: model[2].up.weight.data.mul_(2),
        lambda model: setattr(model[2].up.weight, "data", torch.randn(16, 8)),
        lambda model: setattr(model[2].up, "weight", nn.Parameter(torch.randn(16, 8))),
        lambda model: model.__setitem__(2, Block().eval()),
    ],
)
def test_new_weights_are_used_at_once_without_compiling(update):
    model = stack()
    fast = wrap(model)
    check(fast, model, X)
    before, work = model(X), counts(fast)
    update(model)
    assert not torch.equal(model(X), before)
    torch.testing.assert_close(compiled_call(fast, X), model(X))
    assert counts(fast) == work


def test_weights_of_another_dtype_or_layout():
    model = mlp()
    fast = wrap(model)
    check(fast, model, X)
    model[0].weight.data = torch.randn(8, 16).t()
    check(fast, model, X)
    fast.to(torch.float64)
    with pytest.raises(RuntimeError, match="dtype"):
        fast(X)
    check(fast, model, X.double())


def test_adapter_swap_reuses_the_code():
    def forward(self, x):
        return self.base(x) + self.adapters[self.active](x)

    model = Forward(forward, base=mlp(), adapters=nn.ModuleDict({"a": mlp(), "b": mlp()}), active="a")
    fast = wrap(model)
    check(fast, model, X)
    model.active = "b"
    check(fast, model, X)
    assert modcache.report(fast).compiles == 1


def test_replaced_weights_are_freed():
    model = stack()
    fast = wrap(model)
    check(fast, model, X)
    check(fast, model, X[0])
    old = weakref.ref(model[2].up.weight)
    model[2] = Block().eval()
    check(fast, model, X)
    gc.collect()
    assert old() is None


def test_autocast_modes_and_inference_mode():
    model = stack()
    fast = wrap(model)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype=dtype, enabled=dtype is not None):
            check(fast, model, X)
            assert fast(X).dtype == (dtype or torch.float32)
    with torch.inference_mode():
        check(fast, model, X)
        assert fast(X).is_inference()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_running_statistics_follow_train_and_eval(mode):
    plain = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.BatchNorm1d(8))
    fast = wrap(copy.deepcopy(plain))
    for switch in (nn.Module.train, nn.Module.eval, lambda model: model.train()[1].eval(), nn.Module.train):
        switch(plain), switch(fast)
        for call in (fast, functools.partial(compiled_call, fast)):
            x = torch.randn(5, 8)
            with mode():
                torch.testing.assert_close(call(x), plain(x))
            torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert modcache.report(fast).traces == 3


def test_hooks_fire_on_every_call_and_the_rest_stays_compiled():
    model = stack()
    fast = wrap(model)
    check(fast, model, X)
    seen = []
    handles = [
        model[2].up.register_forward_hook(lambda module, args, output: seen.append((module, output))),
        model[3].register_forward_pre_hook(lambda module, args: (args[0] + 1,)),
    ]
    check(fast, model, X, share=0.85)
    assert [module for module, _ in seen] == [model[2].up] * 3
    torch.testing.assert_close(seen[0][1], seen[2][1])
    assert {"1", "4"} <= {subgraph.name[0] for subgraph in modcache.report(fast).subgraphs}
    assert not any("_compiled_call_impl" in vars(module) for module in model.modules())

    for handle in handles:
        handle.remove()
    torch.testing.assert_close(compiled_call(fast, X), model(X))
    assert len(seen) == 3


def test_hook_on_the_model_itself_leaves_the_plan_alone():
    model = mlp()
    fast = wrap(model)
    check(fast, model, X)
    seen = []
    fast.register_forward_hook(lambda module, args, output: seen.append(output) or output * 2)
    torch.testing.assert_close(compiled_call(fast, X), model(X))
    assert len(seen) == 2 and counts(fast) == (1, 1)


def test_hook_for_all_modules_fires():
    model = mlp()
    fast = wrap(model)
    check(fast, model, X)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda *args: seen.append(1)):  # noqa: SIM117
        with pytest.warns(modcache.ModcacheWarning, match="all modules"):
            fast(X)
    assert len(seen) == 4
