"""Published models, wrapped as a user would: with no options."""

import pytest
import torch
import transformers
from helpers import compiled_call, counts, forget_process_state, wrap

import torch_modcache as modcache
from torch_modcache.demo.examples import load_example
from torch_modcache.guards.structure import tensors_in


def assert_same(actual, expected):
    assert type(actual) is type(expected) and list(actual) == list(expected)
    for ours, theirs in zip(tensors_in(actual), tensors_in(expected), strict=True):
        largest = max(theirs.abs().max().item(), 5)  # rounding in a sum follows its terms, and not its result
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5 * largest)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "subgraphs", "distinct"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 8, 3),
        ("microsoft/resnet-50", 1, 1),
        ("google-bert/bert-base-uncased", 14, 3),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 32, 3),
        ("google/vit-base-patch16-224", 14, 3),
        ("openai/whisper-tiny", 6, 3),
    ],
)
def test_runs_compiled_and_starts_warm(name, subgraphs, distinct):
    model, inputs = load_example(name)
    expected = model(**inputs)
    for work in [(1, distinct), (0, 0)]:
        forget_process_state()
        fast = modcache.wrap(model)
        assert_same(fast(**inputs), expected)
        modcache.wait(fast)
        assert_same(compiled_call(fast, **inputs), expected)
        assert counts(fast) == work
        assert [subgraph.backend for subgraph in modcache.report(fast).subgraphs] == ["native"] * subgraphs
    if "attention_mask" in inputs:  # eager skips a mask of ones, and the plan must not
        inputs["attention_mask"][:, -5:] = 0
        assert_same(compiled_call(fast, **inputs), model(**inputs))


SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}


@pytest.mark.slow
def test_key_value_cache_comes_back_whole_and_can_be_used():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    ids = torch.randint(50, (1, 6))
    for _ in range(2):
        forget_process_state()
        fast = wrap(model, strict=True)
        fast(ids)
        result, expected = compiled_call(fast, ids), model(ids)
        assert_same(result, expected)
        assert_same(*(model(ids[:, :1], past_key_values=output.past_key_values) for output in (result, expected)))
    assert counts(fast) == (0, 0)


@pytest.mark.slow
def test_hidden_states_config_changes_and_saving(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**SMALL)).eval()
    fast, ids = wrap(model, strict=True), torch.randint(50, (2, 6))
    for model.config.output_hidden_states in (False, True, False):
        fast(ids)
        assert_same(compiled_call(fast, ids), model(ids))
    fast.save_pretrained(tmp_path / "saved")
    assert_same(transformers.AutoModel.from_pretrained(tmp_path / "saved")(ids), model(ids))
