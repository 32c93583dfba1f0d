"""Pipelines of transformers', with small random models."""

import copy
import gc
import pickle
import weakref

import numpy
import PIL.Image
import pytest
import tokenizers
import torch
import transformers
from helpers import assert_compiled, counts, wrap
from language_models import GREEDY, language_model

import torch_modcache as modcache

SMALL = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = ["a b c", "d e", "f g h i j", "k l m n"]
ALL_BUT_PROCESSING = 0.9  # of inputs and results, which a pipeline does in Python


def tokenizer(**settings):
    words = ["[PAD]", "[UNK]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz", *map(str, range(21))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "[PAD]", "mask_token": "[MASK]", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names, **settings)


def bert_pipeline(task="text-classification", kind=transformers.BertForSequenceClassification):
    model = kind(transformers.BertConfig(vocab_size=50, initializer_range=0.3, **SMALL)).eval()
    return transformers.pipeline(task, model=model, tokenizer=tokenizer(), device="cpu")


def assert_alike(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_alike(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=1e-4) if isinstance(ours, float) else theirs)


def assert_served(fast, plain, inputs, **options):
    """With the plain pipeline's result, and without an eager call of the model."""
    before = modcache.report(fast)
    assert_alike(fast(copy.deepcopy(inputs), **options), plain(copy.deepcopy(inputs), **options))
    after = modcache.report(fast)
    assert after.compiled_calls > before.compiled_calls and after.eager_calls == before.eager_calls, after
    assert_compiled(fast, ALL_BUT_PROCESSING)


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, position):
        return TEXTS[position]


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("text-classification", transformers.BertForSequenceClassification),
        ("feature-extraction", transformers.BertModel),
        ("fill-mask", transformers.BertForMaskedLM),
    ],
)
def test_tasks_on_text_with_default_options(task, kind):
    fast = modcache.wrap(plain := bert_pipeline(task, kind))
    with torch.enable_grad():  # a pipeline turns them off by itself
        modcache.warmup(fast, "a [MASK] c")
        assert_served(fast, plain, "[MASK] e f")
    assert fast.call_count == 1


@pytest.mark.slow
def test_lists_batches_and_lazy_inputs():
    fast = wrap(plain := bert_pipeline(), strict=True, dynamic=True)
    modcache.warmup(fast, Texts(), batch_size=2)
    work = counts(fast)
    assert_served(fast, plain, TEXTS)
    assert_served(fast, plain, TEXTS, batch_size=3, top_k=None)
    for inputs in (Texts(), (text for text in TEXTS)):
        before = modcache.report(fast).compiled_calls
        results = fast(inputs, batch_size=2)
        assert modcache.report(fast).compiled_calls == before
        assert_alike(list(results), plain(TEXTS, batch_size=2))
        assert modcache.report(fast).compiled_calls == before + 2
        assert_compiled(fast)
    assert counts(fast) == work


def test_one_plan_serves_inputs_in_any_order():
    fast = wrap(plain := bert_pipeline(), strict=True)
    inputs = list(plain.preprocess(TEXTS[0]).items())
    for order in (inputs, inputs[::-1]):  # as batches have it in two processes
        fast.forward(dict(order))
    assert_compiled(fast)


def test_a_warmup_does_not_use_up_a_generator():
    texts = (text for text in TEXTS)
    with pytest.raises(TypeError, match="pass a list"):
        modcache.warmup(wrap(bert_pipeline()), texts)
    assert list(texts) == TEXTS


def test_it_stands_in_for_the_pipeline_which_stays_eager(tmp_path):
    fast = wrap(plain := bert_pipeline(), strict=True)
    assert isinstance(fast, type(plain)) and fast.__class__ is type(plain)
    assert fast.tokenizer is plain.tokenizer and fast.task == plain.task
    assert type(plain.model) is transformers.BertForSequenceClassification
    assert fast.model.classifier is plain.model.classifier
    for one in (fast, pickle.loads(pickle.dumps(fast)), copy.copy(fast), wrap(fast), wrap(plain.predict)):
        one(TEXTS[0])
        assert_served(one, plain, TEXTS[0])
    fast.save_pretrained(tmp_path / "saved")
    assert_alike(transformers.pipeline(plain.task, str(tmp_path / "saved"), device="cpu")(TEXTS), plain(TEXTS))


def test_a_model_that_is_assigned_later_is_compiled():
    fast, other = wrap(plain := bert_pipeline(), strict=True), bert_pipeline()
    fast(TEXTS[0])
    fast.model = other.model
    fast(TEXTS[0])
    assert_served(fast, other, TEXTS[0])
    assert fast(TEXTS[0]) != plain(TEXTS[0]) and plain.model is not other.model


def test_the_model_that_it_has_stays_warm_when_it_is_assigned_again():
    modcache.warmup(fast := wrap(plain := bert_pipeline(), strict=True), TEXTS[0])
    own = fast.model
    fast.model = plain.model
    assert_served(fast, plain, TEXTS[0])
    fast.model = bert_pipeline().model
    fast.model = own
    assert_served(fast, plain, TEXTS[0])


def test_wrappers_that_take_turns_keep_their_plans():
    fast, plains = wrap(bert_pipeline()), [bert_pipeline(), bert_pipeline()]
    wrappers = [wrap(plain.model, background=True) for plain in plains]
    for fast.model in wrappers:
        modcache.warmup(fast, TEXTS[0])
    for fast.model, plain in zip(wrappers * 2, plains * 2, strict=True):
        assert_alike(fast(TEXTS[0]), plain(TEXTS[0]))
    assert [(report.compiled_calls, report.eager_calls) for report in map(modcache.report, wrappers)] == [(2, 0)] * 2


def test_plain_models_that_take_turns_get_a_warning():
    fast, models = wrap(bert_pipeline()), [bert_pipeline().model, bert_pipeline().model]
    for model in models * 2:
        fast.model = model
    with pytest.warns(modcache.ModcacheWarning, match="wrap each model yourself"):
        fast.model = models[0]


def test_an_assigned_wrapper_keeps_the_forward_that_was_set_on_it():
    fast, plain = wrap(bert_pipeline()), bert_pipeline()
    forward = (own := wrap(plain.model)).forward
    own.forward = lambda **inputs: {"logits": -forward(**inputs).logits}
    fast.model = own
    modcache.warmup(fast, TEXTS[0])
    assert fast(TEXTS[0])[0]["label"] != plain(TEXTS[0])[0]["label"]
    assert modcache.report(fast).compiled_calls == 1


def test_its_report_and_copies_include_an_assigned_wrapper(capsys):
    fast = wrap(plain := bert_pipeline())
    fast.model = wrap(plain.model, precision="int8")
    modcache.explain(fast, TEXTS[0])
    assert "Precision was lowered" in capsys.readouterr().out
    for one in (fast, copy.copy(fast), copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        modcache.warmup(one, TEXTS[0])
        one(TEXTS[0])
        report = modcache.report(one)
        assert report.compiled_calls and report.subgraphs and report.precision


def test_a_plain_model_takes_the_place_of_its_assigned_wrapper():
    fast = wrap(plain := bert_pipeline())
    fast.model = wrap(plain.model, precision="int8")
    fast.model = plain.model
    fast(TEXTS[0])
    assert_served(fast, plain, TEXTS[0])


def test_a_replaced_model_is_freed():
    fast, weights = wrap(bert_pipeline(), strict=True, freeze=True), []
    for _ in range(2):
        modcache.warmup(fast, TEXTS[0])
        weights.append(weakref.ref(fast.model.classifier.weight))
        fast.model = bert_pipeline().model
    gc.collect()
    assert [weight() for weight in weights] == [None, None]


def test_patterns_must_match_a_model_that_is_assigned():
    fast = wrap(plain := bert_pipeline(), precision={"model.bert.*": "int8"})
    with pytest.raises(ValueError, match="matches no module"):
        fast.model = torch.nn.Sequential(plain.model)
    assert fast.model.bert is plain.model.bert


def test_a_precision_that_lowers_no_layer_leaves_the_model_compiled(capsys):
    fast = wrap(plain := bert_pipeline(), precision={"model.bert.embeddings.LayerNorm": "int8"})
    modcache.warmup(fast, TEXTS[0])
    for _ in range(3):
        assert_served(fast, plain, TEXTS[0])
    assert set(modcache.report(fast).precision.layers.values()) == {"unchanged"}
    modcache.explain(fast, TEXTS[0])
    assert "No layer's precision was lowered" in capsys.readouterr().out


def test_its_model_can_be_packed(tmp_path):
    modcache.warmup(fast := wrap(plain := bert_pipeline(), strict=True), TEXTS[:2], batch_size=2)
    with pytest.raises(TypeError, match=r"such as \.model"):
        modcache.pack(fast, tmp_path / "packed", key := modcache.generate_key())
    modcache.pack(fast.model, tmp_path / "packed", key)
    inputs = dict(plain.tokenizer(TEXTS[:2], padding=True, return_tensors="pt"))
    torch.testing.assert_close(modcache.load(tmp_path / "packed", key)(**inputs).logits, plain.model(**inputs).logits)


def test_a_pipeline_without_a_module_warns():
    plain = bert_pipeline()
    plain.model = object()
    with pytest.warns(modcache.ModcacheWarning, match="holds no torch.nn.Module"):
        wrap(plain)


@pytest.mark.slow
def test_a_warmup_covers_generation():
    model = language_model("llama", num_hidden_layers=1)
    plain = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer(padding_side="left"))
    streamer = transformers.TextIteratorStreamer(plain.tokenizer)
    modcache.warmup(fast := wrap(plain, strict=True), "a b c", **GREEDY, streamer=streamer)
    assert streamer.text_queue.empty()
    assert_served(fast, plain, "a", **GREEDY)
    assert_served(fast, plain, TEXTS, batch_size=4, **GREEDY)


def test_images_and_explain(capsys):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=4, **SMALL)).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    plain = transformers.pipeline("image-classification", model=model, image_processor=processor)
    images = [PIL.Image.new("RGB", (20, 30), colour) for colour in ("red", "blue")]
    modcache.explain(fast := modcache.wrap(plain), images[0])
    assert "Reasons" not in capsys.readouterr().out
    assert_served(fast, plain, images)


def test_speech():
    sizes = {"conv_dim": (16,), "conv_stride": (8,), "conv_kernel": (8,), "num_conv_pos_embeddings": 4}
    model = transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**SMALL, **sizes)).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor()
    plain = transformers.pipeline("audio-classification", model=model, feature_extractor=extractor)
    audio = {"raw": numpy.random.default_rng(0).normal(size=400).astype("float32"), "sampling_rate": 16000}
    modcache.warmup(fast := modcache.wrap(plain), audio)
    assert_served(fast, plain, audio)
