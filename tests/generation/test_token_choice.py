"""The library's scores against transformers' own processors, and what is left without the library."""

import pytest
import torch
import transformers

from torch_modcache.generation import sampling
from torch_modcache.generation.sampling import TokenChoice
from torch_modcache.generation.settings import Lengths, Settings
from torch_modcache.native.library import MissingLibrary

SEQUENCE = torch.tensor([[3, 4, 3], [9, 9, 9]]).repeat(8, 1)
PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def choice_for(least=0, **settings):
    return TokenChoice(Settings().updated(settings), Lengths(3, least, 4), SEQUENCE, torch.ones_like(SEQUENCE), seed=7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # in which many scores are tied
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"top_k": 1},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "temperature": 1.7, "top_k": 9000, "min_p": 0.05},
    ],
    ids=str,
)
def test_scores_and_draws_are_those_of_transformers(settings, dtype):
    logits = (3 * torch.randn(len(SEQUENCE), 5000)).to(dtype)
    processors = transformers.LogitsProcessorList(PROCESSORS[name](value) for name, value in settings.items())
    expected, choice = processors(SEQUENCE, logits.to(torch.float32, copy=True)), choice_for(do_sample=True, **settings)
    assert torch.equal(choice._scores(logits, SEQUENCE), expected)
    draws = torch.multinomial(expected.softmax(1), 1, generator=torch.Generator().manual_seed(7))
    assert torch.equal(choice.next(logits, SEQUENCE), draws[:, 0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_scores_that_give_no_chances_are_refused(value):
    logits = torch.randn(len(SEQUENCE), 100)
    logits[1, :: 1 if value < 0 else 3] = value
    with pytest.raises(RuntimeError, match="probability tensor"):
        choice_for(do_sample=True, top_k=5, top_p=0.5, min_p=0.1).next(logits, SEQUENCE)


def test_a_forced_token_must_be_in_the_vocabulary():
    with pytest.raises(ValueError, match="not in the vocabulary"):
        choice_for(forced_eos_token_id=100).next(torch.randn(len(SEQUENCE), 100), SEQUENCE)


def test_without_the_library_it_samples_alike_and_names_the_rules_that_it_lacks(monkeypatch):
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 20, "top_p": 0.8, "eos_token_id": [*range(50), 999]}
    expected = choice_for(least=4, **settings).next(logits := torch.randn(len(SEQUENCE), 100), SEQUENCE)
    monkeypatch.setattr(sampling, "why_missing", lambda: "it is not built")
    assert torch.equal(choice_for(least=4, **settings).next(logits, SEQUENCE), expected) and expected.min() >= 50
    with pytest.raises(MissingLibrary, match="for repetition_penalty, but it is not built"):
        choice_for(repetition_penalty=2.0)
