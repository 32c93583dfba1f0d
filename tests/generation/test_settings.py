"""A packed generator gives the model's own tokens, in Python and in C++, or `pack` refuses."""

import contextlib

import pytest
import torch
import transformers
from cpp_driver import CppError, Driver
from helpers import TESTS, repack, wrap
from language_models import language_model, prompt
from serving import InThisProcess

import torch_modcache as modcache

FORMATS = TESTS / "formats"
KEY = FORMATS / "not-secret.key"
pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
SHORT = {"max_new_tokens": 4, "min_new_tokens": 4}
_TWO_STACKS = {"vocab_size": 50, "d_model": 16, "init_std": 0.5}
for _side in ("encoder", "decoder"):
    _TWO_STACKS |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 16}
_ONE_STACK = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_ONE_STACK |= {"num_attention_heads": 2, "initializer_range": 0.5, "pad_token_id": 0, "eos_token_id": 2}


def llama(kind=transformers.LlamaForCausalLM, **settings):
    return kind(transformers.LlamaConfig(**_ONE_STACK, **settings)).eval()


def generated(model, *calls, **options):
    fast = wrap(model, strict=True, **options)
    for call in calls:
        fast.generate(**{**SHORT, **call})
    return fast


@pytest.fixture(scope="module")
def driver():
    with Driver() as running:
        yield running


@pytest.fixture
def servers():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def packed(driver, servers, tmp_path):
    """Packs a wrapper. Returns a function which checks that Python, C++ and the server give the model's tokens."""

    def pack(fast, model):
        modcache.pack(fast, path := tmp_path / "model.enc", KEY)
        driver.load(path, KEY)
        run = modcache.load(path, KEY)
        served = modcache.connect(servers.enter_context(InThisProcess(path, KEY)).address)

        def agreed_tokens(given, attention_mask=None, **settings):
            mask = {} if attention_mask is None else {"attention_mask": attention_mask}
            torch.manual_seed(5)
            expected = model.generate(given, **mask, **settings).tolist()
            assert run.generate(given, **mask, **settings, seed=5).tolist() == expected
            assert served.generate(given, **mask, **settings, seed=5).tolist() == expected
            if None not in settings.values():
                assert driver.ask(generate=given, **mask, **settings, seed=5)["tokens"].tolist() == expected
            assert modcache.report(run).eager_calls == 0 < modcache.report(run).compiled_calls
            assert {part.backend for part in modcache.report(run).subgraphs} == {"native"}
            return expected

        agreed_tokens.run = run
        return agreed_tokens

    return pack


def settings_that_matter(row):
    """Each changes the 20 tokens that are in `row`."""
    sampled = {"do_sample": True, "temperature": 3.0}
    return [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.3},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.1},
        {"encoder_no_repeat_ngram_size": 1},
        {"bad_words_ids": [[row[0]], [2], row[2:4], row[4:7]]},
        {"bad_words_ids": [row[2:4]]},
        {"suppress_tokens": [row[1], row[3], 999]},
        {"begin_suppress_tokens": row[:1]},
        {"max_length": 11},
        {"eos_token_id": row[:3], "min_length": 12},
        {"eos_token_id": row[:3], "min_new_tokens": 3},
        {"forced_eos_token_id": [9], "max_new_tokens": 5},
        {**sampled, "min_p": 0.3},
        {**sampled, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.4},
    ]


@pytest.mark.cpp
def test_settings_in_the_call(packed):
    inputs = prompt(3, 8, 2)
    agreed = packed(generated(model := llama(), inputs), model)
    plain = agreed(*inputs.values())
    for settings in settings_that_matter(plain[0][8:]):
        assert agreed(*inputs.values(), **settings) != plain, settings
    assert agreed(inputs["input_ids"], num_beams=1, use_cache=True) == plain
    for settings, error in [
        ({"num_beams": 2}, ValueError),
        ({"typical_p": 0.5}, ValueError),
        ({"sequence_bias": [[[3], 1.0]]}, TypeError),
        ({"max_length": 8}, ValueError),
        ({"bad_words_ids": [3]}, ValueError),
        ({"repetition_penalty": 0}, ValueError),
        ({"language": "en"}, ValueError),
    ]:
        with pytest.raises(error, match=next(iter(settings))):
            agreed.run.generate(**inputs, **settings)


@pytest.mark.cpp
def test_settings_of_the_model(packed):
    fast = generated(model := llama(max_position_embeddings=24), inputs := prompt(3, 8, 2))
    plain = packed(fast, model)(*inputs.values(), eos_token_id=None)
    assert len(plain[0]) == 24
    settings = {name: value for some in settings_that_matter(plain[0][8:]) for name, value in some.items()}
    model.generation_config.update(**{**settings, "max_new_tokens": None, "max_length": 20})
    agreed = packed(fast, model)
    assert agreed(*inputs.values()) != plain
    assert (
        agreed(*inputs.values(), **{**dict.fromkeys(settings), "max_length": 24}) == plain
    )  # None switches a setting off


@pytest.mark.cpp
def test_a_translator_keeps_its_language_and_infers_no_mask(packed):
    model = transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(**_TWO_STACKS)).eval()
    model.generation_config.update(forced_bos_token_id=41, begin_suppress_tokens=list(range(25)))
    ids = torch.tensor([[5, 6, 2, 1, 1, 1, 1], [5, 9, 8, 7, 6, 3, 2]])
    agreed = packed(fast := generated(model, inputs := {"input_ids": ids, "attention_mask": (ids != 1).long()}), model)
    eager_calls = modcache.report(fast).eager_calls
    fast.generate(**inputs, **SHORT)
    assert modcache.report(fast).eager_calls == eager_calls  # the comparison has cost the wrapper no plan
    assert [row[1] for row in agreed(ids)] == [41, 41]
    assert agreed(ids) != agreed(ids, (ids != 1).long())
    assert agreed(ids, forced_bos_token_id=42, decoder_start_token_id=3, encoder_no_repeat_ngram_size=2)[0][:2] == [
        3,
        42,
    ]


@pytest.mark.cpp
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_generation_without_a_cache(packed, name):
    model = llama(use_cache=False) if name == "llama" else language_model(name)
    agreed = packed(generated(model, {**prompt(2, 5, 1), "use_cache": False}), model)
    assert len(agreed(*prompt(3, 7, 2).values(), max_new_tokens=9, min_new_tokens=9)[0]) >= 10


@pytest.mark.cpp
def test_longrope_fills_its_cache_again_past_the_original_length(packed):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    config = transformers.Phi3Config(**{**_ONE_STACK, "num_hidden_layers": 2}, **lengths, rope_parameters=rope)
    model = transformers.Phi3ForCausalLM(config).eval()
    agreed = packed(generated(model, prompt(1, 5), prompt(1, 5)), model)
    for length in (4, 16, 17):
        assert len(agreed(prompt(1, length)["input_ids"], max_new_tokens=20, min_new_tokens=20)[0]) == length + 20


@pytest.mark.cpp
def test_dynamic_rope(packed):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    fast = generated(model := llama(max_position_embeddings=12, rope_parameters=rope), prompt(1, 5))
    agreed = packed(fast, model)
    for length in (4, 15, 4):
        assert len(agreed(prompt(1, length)["input_ids"], max_new_tokens=20, min_new_tokens=20)[0]) == length + 20


def whisper():
    sizes = {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 30}
    tokens = {"pad_token_id": 40, "bos_token_id": 40, "eos_token_id": 40, "decoder_start_token_id": 41}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**_TWO_STACKS, **sizes, **tokens))
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        lang_to_id={"<|en|>": 42, "<|de|>": 43, "<|fr|>": 44},
        task_to_id={"transcribe": 45, "translate": 46},
        forced_decoder_ids=[[1, None], [2, 45]],
        no_timestamps_token_id=49,
        is_multilingual=True,
        suppress_tokens=[3, 41],
        begin_suppress_tokens=[40],
        max_length=12,
    )
    return model.eval()


@pytest.mark.cpp
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_whisper(packed, driver):
    audio, mask = torch.randn(5, 4, 16), torch.ones(5, 16, dtype=torch.int32)
    agreed = packed(generated(model := whisper(), {"input_features": audio, "attention_mask": mask}), model)
    plain = agreed(audio)
    assert agreed(audio[:3], mask[:3]) == agreed.run.generate(input_features=audio[:3]).tolist()
    assert (
        agreed(audio, language="german")
        != agreed(audio, language="fr")
        != agreed(audio, language="fr", task="translate")
    )
    assert agreed(audio, task="translate") != plain
    assert agreed(audio, temperature=2.0) != plain
    assert len(agreed(audio, max_length=99, min_new_tokens=99)[0]) == 26
    likely_to_end = agreed(audio, suppress_tokens=list(range(4, 40)), temperature=50.0)
    assert 40 in (row[-1] for row in likely_to_end)
    with pytest.raises(ValueError, match="no language 'klingon'"):
        agreed.run.generate(audio, language="klingon")
    with pytest.raises(CppError, match="no language 'klingon'"):
        driver.ask(generate=audio, language="klingon")


class Steered(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, direction=1.0, **kwargs):
        output = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        output.logits = output.logits * direction
        return output


@pytest.mark.cpp
def test_plans_for_another_value_of_an_argument_are_left_out(packed):
    fast = generated(model := llama(Steered), {**(inputs := prompt(1, 5)), "direction": -1.0})
    with pytest.raises(modcache.ModcacheError, match=r"made with direction=-1\.0"):
        packed(fast, model)
    fast.generate(**inputs, **SHORT)
    with torch.autocast("cpu"):
        fast.generate(**inputs, **SHORT)
    with pytest.warns(modcache.ModcacheWarning) as caught, torch.autocast("cpu"):
        agreed = packed(fast, model)
    assert all(any(word in str(one.message) for one in caught) for word in ("direction=-1.0", "autocast"))
    assert agreed(*inputs.values()) != model.generate(**inputs, direction=-1.0).tolist()


class Censored(transformers.LlamaForCausalLM):
    def generate(self, *args, **kwargs):
        return super().generate(*args, **kwargs, suppress_tokens=list(range(45)))


class Stretched(transformers.LlamaForCausalLM):
    def prepare_inputs_for_generation(self, *args, **kwargs):
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)
        return {**inputs, "position_ids": inputs["position_ids"] * 3}


class Printing(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        if kwargs.get("use_cache"):
            print(input_ids)
        return super().forward(input_ids, attention_mask, **kwargs)


def test_pack_says_why_generate_is_left_out(tmp_path):
    modcache.warmup(fast := wrap(llama(Printing, use_cache=False)), ids := prompt(1, 5)["input_ids"])
    with pytest.warns(modcache.ModcacheWarning) as caught:
        fast.generate(ids, max_new_tokens=1, use_cache=True)
        modcache.pack(fast, tmp_path / "model.enc", KEY)
    assert any("a step of generate is not one graph" in str(one.message) for one in caught)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config", "call", "reason"),
    [
        (Censored, {}, {}, "other tokens of the same logits"),
        (Stretched, {}, {}, r"the logits of step 1 are \d+% off"),
        (transformers.LlamaForCausalLM, {"num_beams": 4, "typical_p": 0.5}, {}, "the model's num_beams, typical_p"),
        (transformers.LlamaForCausalLM, {}, {"cache_implementation": "static"}, "static cache"),
    ],
)
def test_pack_refuses_with_the_reason(tmp_path, kind, config, call, reason):
    fast, state = generated(model := llama(kind), {**prompt(1, 5), **call}), torch.get_rng_state()
    vars(model.generation_config).update(config)
    with pytest.raises(modcache.ModcacheError, match=reason):
        modcache.pack(fast, tmp_path / "model.enc", KEY)
    assert not (tmp_path / "model.enc").exists() and torch.equal(state, torch.get_rng_state())


@pytest.mark.cpp
def test_a_file_of_version_3(driver, tmp_path):
    driver.load(path := FORMATS / "3-generator.enc", KEY)
    ids, expected = torch.tensor([[5, 6, 7]]), [[5, 6, 7, 7, 10, 11, 9, 9, 3, 1]]
    assert modcache.load(path, KEY).generate(ids).tolist() == driver.ask(generate=ids)["tokens"].tolist() == expected

    def with_a_later_setting(manifest, graphs):
        manifest["generation"]["settings"]["later"] = 1

    (later := tmp_path / "later.enc").write_bytes(repack(path, KEY, edit=with_a_later_setting))
    for load, error in ((modcache.load, modcache.UnsupportedFileError), (driver.load, CppError)):
        with pytest.raises(error, match="has a setting that"):
            load(later, KEY)


@pytest.mark.slow
def test_pack_warns_of_prompts_that_only_beams_have_taken(tmp_path):
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**_TWO_STACKS)).eval()
    single, batch = prompt(1, 5)["input_ids"], prompt(2, 5)["input_ids"]
    fast = generated(model, {"input_ids": single, "num_beams": 2}, {"input_ids": batch})
    with pytest.warns(modcache.ModcacheWarning, match=r"refuses a prompt of the shape \[1, 5\]"):
        modcache.pack(fast, path := tmp_path / "model.enc", KEY)
    assert modcache.load(path, KEY).generate(batch, **SHORT).equal(model.generate(batch, **SHORT))
