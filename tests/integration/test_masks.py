"""One plan serves every mask. Transformers 4 takes other ways for that, so `make test-transformers-4` runs this too."""

import pytest
import torch
import transformers
from helpers import check, compiled_call, counts, forget_process_state, wrap
from language_models import IS_VERSION_4, language_model, prompt

import torch_modcache as modcache

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"initializer_range": 0.3}
MAKERS = {
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**SMALL, intermediate_size=32)),
}
if IS_VERSION_4:  # where these build their masks in ways of their own
    MAKERS |= {
        "distilbert": lambda: transformers.DistilBertModel(transformers.DistilBertConfig(**SMALL, hidden_dim=32)),
        "roberta": lambda: transformers.RobertaModel(transformers.RobertaConfig(**SMALL, intermediate_size=32)),
        "llama": lambda: language_model("llama", num_hidden_layers=1, use_cache=False),
        "sliding window": lambda: language_model("sliding window", num_hidden_layers=1, use_cache=False),
        "opt": lambda: transformers.OPTForCausalLM(transformers.OPTConfig(**SMALL, ffn_dim=32, use_cache=False)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_a_plan_from_a_mask_of_ones_serves_padding(name, tmp_path):
    fast = wrap(model := MAKERS[name]().eval(), strict=True, dynamic=True)
    check(fast, model, **prompt(2, 5))
    with pytest.warns(modcache.ModcacheWarning, match="a batch of 1"):
        modcache.pack(fast, tmp_path / "model.enc", key := modcache.generate_key())
    packed = modcache.load(tmp_path / "model.enc", key)
    for inputs in (prompt(2, 5, 2), prompt(3, 4, 1), prompt(4, 3)):
        expected = model(**inputs)[0]
        torch.testing.assert_close(compiled_call(fast, **inputs)[0], expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(packed(**inputs)[0], expected, atol=1e-4, rtol=1e-4)
    assert counts(fast)[0] == 1
    forget_process_state()
    check(later := wrap(model, strict=True, dynamic=True), model, **prompt(2, 5))
    assert counts(later) == (0, 0)


def test_an_encoder_without_a_mask():
    check(wrap(model := MAKERS["bert"]().eval(), strict=True), model, prompt(2, 5)["input_ids"])


if IS_VERSION_4:

    def test_a_model_that_needs_version_5_says_so(monkeypatch):
        monkeypatch.setenv("TORCH_MODCACHE_DYNAMO", "0")
        config = transformers.MixtralConfig(**SMALL, intermediate_size=32, num_key_value_heads=1, use_cache=False)
        modcache.warmup(fast := wrap(transformers.MixtralModel(config).eval()), **prompt(2, 5))
        assert any("transformers 5" in (event.advice or "") for event in modcache.report(fast).events)

    @pytest.mark.parametrize("name", ["llama", "sliding window", "opt"])
    def test_positions_count_only_where_eager_builds_a_mask(name):
        fast, usual = wrap(model := MAKERS[name]().eval(), strict=True), torch.arange(5)
        check(fast, model, **prompt(2, 5), cache_position=usual)
        for padding in (0, 1):
            inputs = {**prompt(2, 5, padding), "cache_position": usual.flip(0)}
            torch.testing.assert_close(compiled_call(fast, **inputs), model(**inputs), atol=1e-4, rtol=1e-4)
