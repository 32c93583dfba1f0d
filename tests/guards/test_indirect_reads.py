"""State that forward reaches without spelling out its name, or that looks like other state."""

import functools
import operator
import types

import pytest
import torch
from helpers import Forward, check, run_script, wrap
from torch.nn import functional

from torch_modcache.guards import dict_stamps

X = torch.linspace(-1, 1, 36).reshape(1, 1, 6, 6)
aten = torch.ops.aten

LOOKALIKES = {
    "methods": (torch.Tensor.sin, torch.Tensor.cos),
    "operators": (aten.sin.default, aten.cos.default),
    "operator packets": (aten.sin, aten.cos),
    "method callers": (operator.methodcaller("sin"), operator.methodcaller("cos")),
    "item getters": (operator.itemgetter((0, 0, 1)), operator.itemgetter((0, 0, 2))),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_one_library_function_in_place_of_another(name):
    fast = wrap(model := Forward(lambda m, x: m.apply_it(x) + 1), strict=True)
    for model.apply_it in LOOKALIKES[name]:
        check(fast, model, X)


def test_pooling_functions_that_share_their_code():
    fast = wrap(model := Forward(lambda m, x: m.pool(x, 2)), strict=True)
    for model.pool in (functional.max_pool2d, functional.adaptive_max_pool2d):
        check(fast, model, X)


READS = {
    "getattr": lambda owner, name: getattr(owner, name),
    "reduce": lambda owner, name: functools.reduce(getattr, [name], owner),
    "attrgetter": lambda owner, name: operator.attrgetter(name)(owner),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("place", ["class", "nested", "path"])
def test_what_a_computed_name_reaches(place, read):
    get = READS[read]

    class Model(Forward):
        scale_0 = 2.0

    forwards = {
        "class": lambda m, x: x * get(m, f"scale_{m.stage}"),
        "nested": lambda m, x: x * get(get(m, f"config_{m.stage}"), f"gain_{m.stage}"),
        "path": lambda m, x: x * len(get(m, f"path_{m.stage}")),
    }
    model = Model(forwards[place], stage=0, config_0=types.SimpleNamespace(gain_0=2.0), path_0="a/b")
    check(fast := wrap(model, strict=True), model, X)
    Model.scale_0, model.config_0.gain_0, model.path_0 = 3.0, 3.0, "a/b/c"
    check(fast, model, X)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x * vars(vars(m)[f"config_{m.stage}"])[f"gain_{m.stage}"],
        lambda m, x: x * m.__dict__[f"config_{m.stage}"].__dict__[f"gain_{m.stage}"],
        lambda m, x: x * m.getter(m),
    ],
)
def test_other_ways_to_a_nested_value(forward):
    config = types.SimpleNamespace(gain_0=2.0)
    model = Forward(forward, stage=0, config_0=config, getter=operator.attrgetter("config_0.gain_0"))
    check(fast := wrap(model, strict=True), model, X)
    config.gain_0 = 3.0
    check(fast, model, X)


LOOPS_OVER_A_SET = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abcdef"})
        self.names = set(self.layers)

    def forward(self, x):
        for name in self.names:
            x = self.layers[name](x)
        return x

model = Model()
finish(modcache.wrap(model, **DEFAULT_OPTIONS), model, torch.ones(4), order=list(model.names))
"""


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_loop_over_a_set_under_another_hash_seed(tmp_path):
    runs = [run_script(tmp_path / "loop.py", LOOPS_OVER_A_SET, {"PYTHONHASHSEED": seed}) for seed in "121"]
    assert runs[0]["order"] != runs[1]["order"]
    assert [(run["traces"], run["compiled_calls"]) for run in runs] == [(1, 1), (1, 1), (0, 1)]


def test_a_set_that_is_replaced_by_an_equal_one_in_another_order():
    model = Forward(lambda m, x: torch.stack([x * step for step in m.steps]), steps={0, 8})
    check(fast := wrap(model, strict=True), model, X)
    model.steps = set([8, 0])  # noqa: C405 - these two collide, so the first to be added comes first
    assert list(model.steps) == [8, 0]
    check(fast, model, X)


def test_filling_an_empty_namespace():
    model = Forward(lambda m, x: x * getattr(m.settings, "scale", 1.0), settings=types.SimpleNamespace())
    check(fast := wrap(model, strict=True), model, X)
    vars(model.settings).update({"scale": 3.0})
    check(fast, model, X)


def test_guards_hold_where_dict_versions_never_change(monkeypatch):
    monkeypatch.setattr(dict_stamps.internals, "dict_version", lambda live: 0)
    monkeypatch.setattr(dict_stamps, "fastest_reliable", dict_stamps.fastest_reliable.__wrapped__)
    fast = wrap(model := Forward(lambda m, x: x * m.scale), strict=True)
    for model.scale in (2.0, 3.0):
        check(fast, model, X)


PRETRAINED = """
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(os.environ["SAVED"])
fast, ids = modcache.wrap(model, strict=True), torch.tensor([[1, 2, 3]])
for _ in range(2):
    torch.testing.assert_close(fast(ids, use_cache=False).logits, model(ids, use_cache=False).logits)
print(json.dumps(modcache.report(fast).to_dict()))
"""


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_pretrained_model_starts_warm_under_another_hash_seed(tmp_path):
    """Its generation config keeps a hash of itself, which forward cannot reach."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=9, **sizes)).save_pretrained(saved := str(tmp_path / "saved"))
    runs = [run_script(tmp_path / "start.py", PRETRAINED, {"PYTHONHASHSEED": seed, "SAVED": saved}) for seed in "12"]
    assert [(run["traces"], run["compiled_calls"]) for run in runs] == [(1, 1), (0, 1)]
