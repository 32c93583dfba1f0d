"""The shortest way to a token: the library chooses it, and the stopping criteria are asked only where they matter."""

import pytest
import torch
import transformers
from helpers import wrap
from language_models import CACHE, NAMES, language_model, prompt

from torch_modcache.dispatch.streak import Streak
from torch_modcache.native.token_rules import best_tokens

PLAIN = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("vocabulary", [1, 50, 128, 1000])
def test_the_best_token_is_torchs(dtype, vocabulary):
    torch.manual_seed(0)
    logits = torch.randn(64, 2, vocabulary).mul(2).round(decimals=1).to(dtype)
    logits[32:] = -1 - logits[32:].abs()
    specials = torch.tensor([0.0, -0.0, 0.0, torch.inf, -torch.inf, torch.nan, -torch.nan], dtype=dtype)
    for row in logits[8:56, -1]:
        row[torch.randint(vocabulary, (2,))] = specials[torch.randint(len(specials), (2,))]
    logits[0] = -torch.inf
    for given in (logits, logits[:, -1], logits.mT.contiguous().mT):
        assert best_tokens(given) == logits[:, -1].float().argmax(1).tolist()


@pytest.fixture
def chosen_in_library(monkeypatch):
    """An item for each token whose logits have never left the library."""
    chosen, compute = [], Streak._compute

    def counting(streak, token, tokens):
        is_done = compute(streak, token, tokens)
        chosen.extend([1] * bool(is_done and tokens))
        return is_done

    monkeypatch.setattr(Streak, "_compute", counting)
    return chosen


def warm(name, inputs):
    torch.manual_seed(0)
    fast = wrap(model := language_model(name), strict=True)
    for _ in range(3):
        fast.generate(**inputs, **PLAIN, max_new_tokens=10)
    return fast, model


def assert_same(fast, model, **settings):
    ours, theirs = (one.generate(**PLAIN | settings) for one in (fast, model))
    assert torch.equal(ours.sequences, theirs.sequences)
    for layers in zip(
        *(getattr(one[CACHE], "self_attention_cache", one[CACHE]).layers for one in (ours, theirs)), strict=True
    ):
        torch.testing.assert_close(*([layer.keys, layer.values] for layer in layers), rtol=1e-3, atol=1e-3)
    return ours.sequences


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_tokens_beyond_the_caches_first_buffer(name, chosen_in_library):
    torch.manual_seed(0)
    fast, model = warm(name, inputs := prompt(2, 4, 1))
    assert_same(fast, model, **inputs, max_new_tokens=90)
    assert len(chosen_in_library) > 80


@pytest.mark.slow
def test_each_way_to_end(chosen_in_library, monkeypatch):
    torch.manual_seed(0)
    fast, model = warm("llama", inputs := prompt(2, 4))
    tokens = assert_same(fast, model, **inputs, max_new_tokens=40)
    ends = [next(token for n, token in enumerate(row) if n > 12 and token not in row[4:n]) for row in tokens.tolist()]
    for end in (ends[0], ends):
        assert_same(fast, model, **inputs, max_new_tokens=40, eos_token_id=end)
    for count in (3, 4, 5, 6):
        assert_same(fast, model, **inputs, max_new_tokens=count)
    monkeypatch.setattr(
        transformers.MaxTimeCriteria, "__call__", lambda _, ids, *__, **___: torch.full((2,), ids.shape[1] == 20)
    )
    chosen_in_library.clear()
    assert assert_same(fast, model, **inputs, max_new_tokens=40, max_time=1e6).shape[1] == 20 and chosen_in_library
