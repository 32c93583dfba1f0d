"""Calls end up compiled, or a warning gives the true reason why they do not."""

import asyncio
import contextlib
import copy

import pytest
import torch
import transformers
from helpers import Block, Forward, assert_compiled, compiled_call, mlp, own_warnings, reasons, wrap
from language_models import language_model, prompt
from torch import nn

import torch_modcache as modcache
from torch_modcache.planning import bindings, learner

TEXTS = ["a b c d", "b c", "d a c"]


@pytest.fixture
def bert_folder(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, num_labels=1, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(folder := tmp_path / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return str(folder)


def assert_compiled_and_same(fast, model, method, *args):
    before = modcache.report(fast)
    torch.testing.assert_close(getattr(fast, method)(*args), getattr(model, method)(*args))
    after = modcache.report(fast)
    assert after.eager_calls == before.eager_calls and after.compiled_calls > before.compiled_calls, after.events
    # The share is unknown for a method that is given no tensor.
    assert after.compiled_share is None or after.compiled_share > 0.9, after


@pytest.mark.slow
def test_a_sentence_transformer_is_compiled_after_a_wait(bert_folder):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(bert_folder, device="cpu")
    (fast := modcache.wrap(model)).encode(TEXTS)
    modcache.wait(fast)
    assert_compiled_and_same(fast, model, "encode", TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method", "inputs"),
    [("SentenceTransformer", "encode", TEXTS), ("CrossEncoder", "predict", [(text, "a") for text in TEXTS])],
)
def test_a_warmup_on_texts_covers_one_text(bert_folder, kind, method, inputs):
    model = getattr(pytest.importorskip("sentence_transformers"), kind)(bert_folder, device="cpu")
    modcache.warmup(getattr(fast := wrap(model, dynamic=True), method), inputs)
    for other in (inputs[0], inputs[1:2], inputs[1:], inputs * 11):
        assert_compiled_and_same(fast, model, method, other)


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x)

    def predict(self, rows):
        self.eval()
        try:
            return self(torch.tensor(rows))
        finally:
            self.train()

    def embed(self, rows):
        return self.block(torch.tensor(rows)) if rows else None

    async def embed_later(self, x):
        await asyncio.sleep(0.001)
        return self.block(x)

    def normalize(self, x, is_inner):
        return self.block.norm(x) if is_inner else self.block(x)


@pytest.mark.parametrize("method", ["predict", "embed"])
def test_a_warmup_on_one_row_of_a_list_covers_several(method):
    modcache.warmup(getattr(fast := wrap(model := Predictor(), dynamic=True), method), [[1.0] * 8])
    assert_compiled_and_same(fast, model, method, torch.randn(5, 8).tolist())


def test_a_plan_for_a_state_that_holds_only_during_calls_survives_a_wait():
    fast, rows = wrap(model := Predictor(), background=True), torch.randn(2, 8).tolist()
    fast.predict(rows)
    modcache.wait(fast)
    assert_compiled_and_same(fast, model, "predict", rows)


def test_a_dropped_plan_names_what_has_changed():
    fast, x = wrap(model := Forward(lambda self, x: x * self.gain, gain=2), background=True), torch.randn(3)
    fast(x)
    model.gain = 3
    modcache.wait(fast)
    torch.testing.assert_close(fast(x), x * 3)
    assert "model.gain changed while its plan was being made" in reasons(fast, "eager")
    modcache.wait(fast)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_plans_hold_outside_the_modes_of_their_calls(monkeypatch, mode):
    fast, x = wrap(mlp(), background=True), torch.randn(2, 8)
    for context in (mode, contextlib.nullcontext):
        with context():
            fast(x)
        modcache.wait(fast)
    monkeypatch.setattr(bindings, "Snapshot", None)  # no call walks the model again
    for context in (mode, contextlib.nullcontext) * 2:
        with context():
            compiled_call(fast, x)


def test_an_int_with_a_plan_of_its_own_comes_back_with_another_size():
    fast = wrap(Forward(lambda self, x, step: x * step))
    for size, step in [(4, 5), (6, 7), (8, 9)]:
        fast(torch.randn(size), step)
    for size in (4, 10):
        torch.testing.assert_close(compiled_call(fast, x := torch.randn(size), 5), x * 5)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["assistant_model", "prompt_lookup_num_tokens"])
def test_candidate_tokens_across_a_sliding_window(way):
    model = language_model("sliding window", sliding_window=12, num_hidden_layers=1)
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight.add_(torch.randn_like(assistant.lm_head.weight) * 0.05)
    options = {"max_new_tokens": 16, "eos_token_id": None, way: assistant if way == "assistant_model" else 3}
    fast, inputs = wrap(model), [{"input_ids": prompt(1, 3)["input_ids"].repeat(1, times)} for times in (2, 5)]
    for one in inputs:
        fast.generate(**one, **options)
    eager_calls = modcache.report(fast).eager_calls
    for one in inputs:
        assert torch.equal(fast.generate(**one, **options), model.generate(**one, **options))
    assert modcache.report(fast).eager_calls == eager_calls
    assert_compiled(fast, 0.95)


class Ranges(nn.Module):
    def forward(self, x):
        return x * next(step for step in range(1, 9) if x.shape[0] < 4 * step)

    def generate(self, longest):
        return [self(torch.ones(length)) for length in range(2, longest)]


def test_plans_for_ranges_of_lengths_do_not_use_up_the_limit_in_generation(monkeypatch):
    monkeypatch.setattr(learner, "MOST_PLANS", 2)
    (fast := wrap(model := Ranges())).generate(20)
    assert_compiled_and_same(fast, model, "generate", 20)


def test_a_method_that_starts_to_compute_late_is_compiled():
    fast = wrap(Predictor())
    for rows in [[]] * 130 + [[[1.0] * 8]] * 40:
        fast.embed(rows)
    assert modcache.report(fast).compiled_calls


def test_a_module_further_down_that_a_method_calls_late_is_compiled():
    fast, x = wrap(model := Predictor()), torch.randn(2, 8)
    for is_inner in [False] * 20 + [True] * 20:
        fast.normalize(x, is_inner)
    assert_compiled_and_same(fast, model, "normalize", x, True)


def test_calls_that_are_each_of_a_new_kind_give_a_warning():
    fast = wrap(Forward(lambda self, history: history[-1] + 1))
    with pytest.warns(modcache.ModcacheWarning, match="most calls.*another plan.*argument structure") as caught:
        for length in range(1, 34):
            fast([torch.ones(2) for _ in range(length)])
    assert len(own_warnings(caught)) == 1


def test_a_plan_that_can_never_be_compared_with_eager_gives_a_warning():
    fast = wrap(Forward(lambda self, x: self.layer(x).sigmoid().add_(1), layer=nn.Linear(8, 8)).eval())
    with torch.enable_grad(), pytest.warns(modcache.ModcacheWarning, match="cannot be compared.*inplace.*no_grad"):
        for _ in range(6):
            fast(torch.randn(2, 8))


def test_a_plan_that_refuses_inputs_which_eager_takes_gives_a_warning():
    def look_up(self, indices):
        try:
            return self.table(indices)
        except IndexError:
            return self.table(indices % 4)

    fast = wrap(model := Forward(look_up, table=nn.Embedding(4, 8)))
    fast(torch.tensor([1, 2]))
    with pytest.warns(modcache.ModcacheWarning, match="most calls.*values of these inputs.*out of range"):
        for _ in range(4):
            torch.testing.assert_close(fast(torch.tensor([1, 7])), model(torch.tensor([1, 7])))


def test_a_coroutine_method_is_compiled():
    fast, x = wrap(model := Predictor()), torch.randn(2, 8)
    for _ in range(2):
        torch.testing.assert_close(asyncio.run(fast.embed_later(x)), model(x))
    assert modcache.report(fast).compiled_calls == 1
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(fast.embed_later(x), 1e-6))


def test_the_limit_names_an_object_that_is_made_anew_for_each_call():
    fast, x = wrap(model := Forward(lambda self, x, change: change(x) if self.token else x, token=1)), torch.randn(2)
    with pytest.warns(modcache.ModcacheWarning, match="another plan.*such as a function.*Make the function once"):
        for _ in range(17):
            fast(x, lambda x: x + 1)
    fast = wrap(model)
    with pytest.warns(modcache.ModcacheWarning, match="another plan.*changed: model.token"):
        for _ in range(17):
            model.token = object()
            fast(x, torch.sin)


@pytest.mark.slow
def test_the_call_after_a_wait_starts_the_traces_that_found_no_room():
    model = nn.Sequential(*[nn.Linear(width, width + 1) for width in range(2, 8)], nn.ReLU())
    model[-1].register_forward_hook(lambda *_: None)
    fast, x = wrap(model, background=True), torch.randn(3, 2)
    for _ in range(2):
        fast(x)
        modcache.wait(fast)
    assert modcache.report(fast).traces == 6
    torch.testing.assert_close(compiled_call(fast, x, share=0.95), model(x))
