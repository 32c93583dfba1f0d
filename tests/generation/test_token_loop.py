"""Tokens that are chosen outside transformers' loop are those that it would choose."""

import copy
from functools import partial

import pytest
import torch
import transformers
from helpers import wrap
from language_models import CACHE, NAMES, language_model, prompt, with_cache

import torch_modcache as modcache
from torch_modcache.dispatch.streak import Streak
from torch_modcache.executor.stretches import Stretch
from torch_modcache.huggingface.token_loop import is_standard_streamer
from torch_modcache.precision import monitor

pytestmark = pytest.mark.slow
TOKENS = 24
LONG = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}


class Recorder:
    """A streamer, which does something of its own at one token."""

    def __init__(self, at=None, action=None):
        self.seen, self.at, self.action = [], at, action

    def put(self, tokens):
        self.seen.append(tokens.tolist())
        if len(self.seen) == self.at:
            self.action()

    def end(self):
        self.seen.append("end")


class Digits:
    def decode(self, tokens, **_):
        return "".join(f"{token} " for token in tokens)


@pytest.fixture
def in_streaks(monkeypatch):
    """An item for each token that a streak has computed."""
    computed, compute = [], Streak._compute

    def counting(*args, **kwargs):
        is_done = compute(*args, **kwargs)
        computed.extend([1] * is_done)
        return is_done

    monkeypatch.setattr(Streak, "_compute", counting)
    return computed


def warm(model, inputs, **options):
    fast = wrap(model, strict=True, **options)
    for _ in range(3):
        fast.generate(**inputs, **LONG)
    return fast


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model, single, batch = language_model("llama"), prompt(1, 7), prompt(4, 7, 2)
    fast = modcache.wrap(model, strict=True, cache=False, background=False)
    for inputs in [single, batch] * 3:
        fast.generate(**inputs, **LONG)
    return fast, model, single, batch


def assert_same(fast, model, inputs, **settings):
    outcomes = []
    for one in (fast, model):
        torch.manual_seed(1)
        tokens = one.generate(**inputs, **{**LONG, **settings}, streamer=(streamer := Recorder()))
        outcomes.append((tokens.tolist(), streamer.seen, torch.rand(1)))
    assert outcomes[0] == outcomes[1]


def tensors_of(cache):
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


@pytest.mark.parametrize("name", NAMES)
def test_each_architecture_returns_the_same_tokens_and_cache(name, in_streaks):
    fast = warm(model := language_model(name), inputs := prompt(2, 4, 1))
    in_streaks.clear()
    calls = modcache.report(fast).compiled_calls
    ours, theirs = (one.generate(**inputs, **LONG, return_dict_in_generate=True) for one in (fast, model))
    assert torch.equal(ours.sequences, theirs.sequences) and len(in_streaks) >= TOKENS - 6
    assert modcache.report(fast).compiled_calls - calls == TOKENS + (name == "t5")
    caches = ours.past_key_values, theirs.past_key_values
    torch.testing.assert_close(*map(tensors_of, caches), rtol=1e-4, atol=1e-4, check_stride=name != "sliding window")
    assert caches[0].get_seq_length() == caches[1].get_seq_length()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5], [6, 7]], "suppress_tokens": [9]},
        {"do_sample": True, "min_new_tokens": 6, "eos_token_id": list(range(3, 12))},
        {"forced_eos_token_id": 4},
    ],
    ids=["greedy", "sampling", "bans", "rows that end", "a forced end"],
)
def test_standard_settings(llama, in_streaks, settings):
    fast, model, *prompts = llama
    for inputs in prompts:
        in_streaks.clear()
        assert_same(fast, model, inputs, **settings)
        assert in_streaks


def test_a_streamer_of_transformers_gets_the_same_text(llama, in_streaks):
    fast, model, single, _ = llama
    texts = []
    for one in (fast, model):
        one.generate(**single, **LONG, streamer=(streamer := transformers.TextIteratorStreamer(Digits())))
        texts.append(list(streamer))
    assert texts[0] == texts[1] and in_streaks


@pytest.mark.parametrize(
    "settings",
    [
        {"logits_processor": [lambda tokens, scores: scores.roll(1, 1)]},
        {"stopping_criteria": [lambda tokens, scores: torch.tensor([tokens.shape[1] > 20])]},
        {"prefix_allowed_tokens_fn": lambda row, tokens: [len(tokens), 3]},
    ],
    ids=["processor", "criterion", "function"],
)
def test_the_users_own_rules_keep_transformers_loop(llama, in_streaks, settings):
    fast, model, single, _ = llama
    assert_same(fast, model, single, **settings)
    assert not in_streaks


def test_a_hook_on_the_model_sees_every_token(llama):
    fast, _, single, _ = llama
    calls = []
    with fast.register_forward_hook(lambda *_: calls.append(1)):
        fast.generate(**single, **LONG)
    assert len(calls) == TOKENS


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.weight.data.neg_(),
        lambda model: setattr(model.model.norm, "variance_epsilon", 100.0) or model.model.norm.weight.data[::2].neg_(),
        lambda model: model.register_forward_hook(lambda _, __, output: output.logits.neg_() is None or None),
    ],
    ids=["a weight", "an attribute", "a hook"],
)
def test_a_streamer_changes_the_model(in_streaks, change):
    plain = copy.deepcopy(model := language_model("llama"))
    fast = warm(model, inputs := prompt(1, 5))
    in_streaks.clear()
    ours, theirs = (
        one.generate(**inputs, **LONG, streamer=Recorder(9, lambda one=one: change(one))) for one in (fast, plain)
    )
    assert torch.equal(ours, theirs) and in_streaks


@pytest.mark.parametrize("use", ["a step", "a prompt", "generate"])
def test_a_streamer_calls_the_model(llama, in_streaks, use):
    fast, model, single, _ = llama
    other, outcomes = prompt(1, 5), []
    for one in (fast, model):
        cache = model.generate(**other, **LONG, return_dict_in_generate=True)[CACHE]
        step = {"input_ids": torch.tensor([[9]]), "position_ids": torch.tensor([[cache.get_seq_length()]])}
        action = {
            "a step": partial(one, **step, **with_cache(cache), logits_to_keep=1, use_cache=True, return_dict=True),
            "a prompt": partial(one, **other),
            "generate": partial(one.generate, **other, **LONG),
        }[use]
        outcomes.append(one.generate(**single, **LONG, streamer=Recorder(10, action), return_dict_in_generate=True))
    assert torch.equal(outcomes[0].sequences, outcomes[1].sequences) and in_streaks
    torch.testing.assert_close(*(tensors_of(outcome[CACHE]) for outcome in outcomes))


def test_a_streamer_of_transformers_is_not_trusted_with_parts_of_the_users():
    streamer = transformers.TextStreamer(transformers.ByT5Tokenizer())
    assert is_standard_streamer(streamer)
    streamer.on_finalized_text = lambda *_, **__: None
    assert not is_standard_streamer(streamer) and not is_standard_streamer(transformers.TextStreamer(Digits()))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_token_fails_or_is_interrupted(llama, in_streaks, monkeypatch, error):
    fast, model, single, _ = llama
    caches, run = [transformers.DynamicCache(config=model.config) for _ in range(4)], Stretch.run
    for cache in caches[2:]:
        fast.generate(**single, **LONG, **with_cache(cache))
    in_streaks.clear()

    def fail_once(*args):
        if len(in_streaks) == 5:
            in_streaks.append(1)
            raise error
        run(*args)

    monkeypatch.setattr(Stretch, "run", fail_once)
    if error is RuntimeError:
        tokens = fast.generate(**single, **LONG, **with_cache(caches[0]))
        assert torch.equal(tokens, model.generate(**single, **LONG)) and len(in_streaks) > 10
    else:
        with pytest.raises(KeyboardInterrupt):
            fast.generate(**single, **LONG, **with_cache(caches[0]))
    count = caches[0].get_seq_length() - single["input_ids"].shape[1] + 1
    model.generate(**single, **LONG | {"max_new_tokens": count, "min_new_tokens": count}, **with_cache(caches[1]))
    assert count > 6
    torch.testing.assert_close(*map(tensors_of, caches[:2]), rtol=1e-4, atol=1e-4, check_stride=True)


def test_a_lowered_precision_is_still_measured(in_streaks, monkeypatch):
    fast = warm(language_model("llama"), inputs := prompt(1, 5), precision="bf16")
    measurements, measured = [], monitor._measured
    monkeypatch.setattr(monitor, "_measured", lambda *args: measurements.append(1) or measured(*args))
    in_streaks.clear()
    fast.generate(**inputs, max_new_tokens=150, min_new_tokens=150, do_sample=False)
    assert measurements and len(in_streaks) > 100
