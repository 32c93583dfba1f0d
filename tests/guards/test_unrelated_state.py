"""What other models and torch.compile do to the process must cost no plan, unless forward reads it."""

import pytest
import torch
import transformers
from helpers import WITH_COMPILERS, Forward, check, compiled_call, counts, reasons, run_script, wrap
from transformers.utils import generic, output_capturing

import torch_modcache as modcache

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IDS, PIXELS = torch.arange(10).view(2, 5), torch.linspace(0, 1, 6144).view(2, 3, 32, 32)
MODELS = {
    "bert": (lambda: transformers.BertModel(transformers.BertConfig(**SMALL)).eval(), IDS),
    "llama": (lambda: transformers.LlamaModel(transformers.LlamaConfig(**SMALL, use_cache=False)).eval(), IDS),
    "vit": (lambda: transformers.ViTModel(transformers.ViTConfig(**SMALL, image_size=32)).eval(), PIXELS),
}
RECORDED = output_capturing._CAN_RECORD_REGISTRY
X = torch.ones(3)


def warm(name):
    build, x = MODELS[name]
    modcache.warmup(fast := wrap(model := build(), strict=True), x)
    return fast, model, x


def use_other_classes(tag):
    """New ones, which no earlier test can have registered."""
    type(f"Output_{tag}", (generic.ModelOutput,), {})
    type(f"Model_{tag}", (transformers.BertModel,), {"__module__": "transformers.models.bert.modeling_bert"})(
        transformers.BertConfig(**SMALL)
    )


@pytest.mark.parametrize("name", MODELS)
def test_other_classes_cost_no_plan(name):
    fast, model, x = warm(name)
    sizes = len(RECORDED), len(generic._registered_model_output_types)
    use_other_classes(name)
    assert len(RECORDED) > sizes[0] and len(generic._registered_model_output_types) > sizes[1]
    torch.testing.assert_close(compiled_call(fast, x), model(x))
    assert counts(fast)[0] == 1


def test_the_base_of_output_classes_costs_no_plan(monkeypatch, tmp_path):
    """A pipeline makes the first instance of the base class itself, after its model's first call."""
    registry = generic._registered_model_output_types
    monkeypatch.setattr(generic, "_registered_model_output_types", without_base := registry - {generic.ModelOutput})
    try:
        fast, model, x = warm("bert")
    finally:
        registry |= without_base
    without_base.add(generic.ModelOutput)
    modcache.pack(fast, tmp_path / "model.enc", key := modcache.generate_key())
    torch.testing.assert_close(modcache.load(tmp_path / "model.enc", key)(x)["pooler_output"], model(x).pooler_output)


@pytest.mark.slow
def test_other_classes_cost_no_plan_in_another_process(tmp_path):
    source = """
        import transformers
        from tests.guards.test_unrelated_state import MODELS, SMALL
        if os.environ.get("OTHERS"):
            transformers.AutoModel.from_config(transformers.MistralConfig(**SMALL, num_key_value_heads=1))
            transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))
            transformers.DetrModel
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
        traces = []
        for build, x in list(MODELS.values())[:: -1 if os.environ.get("OTHERS") else 1]:
            fast = modcache.wrap(model := build(), strict=True, **DEFAULT_OPTIONS)
            modcache.warmup(fast, x)
            traces.append(modcache.report(fast).traces)
        finish(fast, model, x, all_traces=traces)
    """
    cold = run_script(tmp_path / "script.py", source, server=WITH_COMPILERS)
    later = run_script(tmp_path / "script.py", source, {"OTHERS": "1"})
    assert (cold["all_traces"], later["all_traces"], later["compiled_calls"]) == ([1, 1, 1], [0, 0, 0], 2)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["replaced", "removed", "edited"])
def test_a_change_to_the_models_own_entry_is_noticed(how):
    model = MODELS["bert"][0]()
    key, entry = str(type(model)), dict(model._can_record_outputs)
    dict.__setitem__(RECORDED, key, entry)  # a copy, which only the registry leads to
    for _ in range(3):
        model(IDS, output_hidden_states=True)
    check(fast := wrap(model, strict=True), model, IDS, output_hidden_states=True)
    if how == "replaced":
        dict.__setitem__(RECORDED, key, {})
    elif how == "removed":
        dict.__delitem__(RECORDED, key)
    else:
        entry.clear()
    assert fast(IDS, output_hidden_states=True).hidden_states is None
    assert any("_CAN_RECORD_REGISTRY" in reason for reason in reasons(fast, "miss"))
    check(fast, model, IDS, output_hidden_states=True)


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: x * len(RECORDED), lambda self, x: x * len(generic._registered_model_output_types)],
)
def test_a_users_forward_that_reads_a_whole_registry(forward):
    model = Forward(forward)
    check(fast := wrap(model), model, X)
    use_other_classes(id(forward))
    check(fast, model, X)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_torch_compile_of_the_same_model_costs_no_plan(name):
    fast, model, x = warm(name)
    torch.compile(model, backend="eager")
    torch.compile(lambda x: x + 1, backend="eager")(X)
    torch.testing.assert_close(compiled_call(fast, x), model(x))
    assert counts(fast)[0] == 1


@pytest.mark.parametrize(
    "forward",
    [lambda self, x: x + hasattr(self, "_is_torch" + "_compile".lower()), lambda self, x: x + len(vars(self))],
)
def test_a_forward_that_reads_the_mark_of_torch_compile(forward):
    model = Forward(forward)
    check(fast := wrap(model), model, X)
    torch.compile(model, backend="eager")
    check(fast, model, X)
