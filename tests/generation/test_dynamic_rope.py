"""Models of transformers' whose rotary frequencies depend on the longest position so far."""

import copy

import pytest
import torch
import transformers
from helpers import reasons, wrap
from language_models import GREEDY, language_model, prompt

import torch_modcache as modcache

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}


def llama():
    return language_model("llama", num_hidden_layers=1, max_position_embeddings=16, rope_parameters=dict(DYNAMIC))


def gemma():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 2}
    config = transformers.Gemma3TextConfig(
        **sizes,
        max_position_embeddings=16,
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters={"full_attention": dict(DYNAMIC), "sliding_attention": {"rope_type": "default"}},
    )
    return transformers.Gemma3ForCausalLM(config).eval()


def assert_same_logits(fast, twin, length, tolerance=1e-4):
    ids = prompt(1, length)["input_ids"]
    ours, theirs = (one(ids, use_cache=False).logits for one in (fast, twin))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_generation_past_the_original_length_is_one_graph():
    twin = copy.deepcopy(model := llama())
    fast, options = modcache.wrap(model), {**GREEDY, "return_dict_in_generate": True, "output_logits": True}
    for length in (9, 30, 20, 5):
        inputs = prompt(1, length)
        ours, theirs = (one.generate(**inputs, **options) for one in (fast, twin))
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
        modcache.wait(fast)
    report = modcache.report(fast)
    assert (report.traces, report.compiled_share) == (2, 1) and report.compiled_calls >= 36


@pytest.mark.slow
@pytest.mark.parametrize("make", [llama, gemma, lambda: llama().bfloat16()], ids=["llama", "gemma", "bfloat16"])
def test_the_frequencies_follow_the_calls_of_the_wrapper_and_of_the_plain_model(make):
    twin = copy.deepcopy(model := make())
    # Our kernels round bfloat16 in other places than torch's, which would hide a slip in the frequencies.
    fast = wrap(model, strict=True, dynamic=True, backend="eager" if model.dtype is torch.bfloat16 else "auto")
    for one, length in [(fast, 8), (fast, 40), (fast, 16), (model, 15), (fast, 30), (fast, 20), (fast, 15), (fast, 17)]:
        assert_same_logits(one, twin, length)
    with torch.inference_mode():
        assert_same_logits(model, twin, 50)
    assert_same_logits(fast, twin, 60)
    assert modcache.report(fast).compiled_calls >= 6 and modcache.report(fast).compiled_share == 1


def test_a_warmup_leaves_the_frequencies_as_they_were():
    twin = copy.deepcopy(model := llama())
    modcache.warmup(fast := wrap(model, strict=True), prompt(1, 40)["input_ids"], use_cache=False)
    assert_same_logits(model, twin, 20)
    assert_same_logits(fast, twin, 40)
    assert modcache.report(fast).eager_calls == 0


def test_a_hook_on_the_rotary_embedding_still_runs():
    twin, seen = copy.deepcopy(model := llama()), []
    model.model.rotary_emb.register_forward_hook(lambda *_: seen.append(1))
    fast = wrap(model)
    for length in (20, 20, 20):
        assert_same_logits(fast, twin, length)
    assert len(seen) == 3 and modcache.report(fast).compiled_calls and "hook" in str(reasons(fast, "eager"))
