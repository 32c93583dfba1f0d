"""Generation, pipelines and fine-tuning, as users' scripts do them."""

import copy

import peft
import pytest
import sentence_transformers
import torch
import transformers
from helpers import ALL_BUT_DECODING, ALL_BUT_DRAWS, assert_compiled, counts, forget_process_state, wrap
from language_models import IS_VERSION_4

import torch_modcache as modcache

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
DISTILBERT = "distilbert/distilbert-base-uncased"
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


def assert_generates(fast, model, **inputs):
    """Returns how many calls ran eagerly."""
    before, tokens = modcache.report(fast), []
    for one in (fast, model):
        torch.manual_seed(0)
        tokens.append(one.generate(**{**GREEDY, **inputs}))
    assert torch.equal(*tokens) and modcache.report(fast).compiled_calls > before.compiled_calls
    assert_compiled(fast, ALL_BUT_DECODING)
    return modcache.report(fast).eager_calls - before.eager_calls


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.lengthy)]
)
def test_language_models_decode_compiled(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    for traces in (2, 0):
        forget_process_state()
        fast = wrap(model, strict=True)
        assert assert_generates(fast, model, **prompt) == 2  # one call for the prompt, and one for a token
        assert counts(fast)[0] == traces


@pytest.mark.hub
def test_whisper_with_its_encoder():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    fast, features = wrap(model, strict=True), torch.randn(1, 80, 3000)
    assert_generates(fast, model, input_features=features, language="en")
    assert assert_generates(fast, model, input_features=features.flip(-1), language="en") == 0
    assert any(subgraph.name.startswith("model.encoder.") for subgraph in modcache.report(fast).subgraphs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 2},
        {"do_sample": True},
        {"use_cache": False},
        *([] if IS_VERSION_4 else [{"cache_implementation": "static", "max_cache_len": 32}]),
    ],
)
def test_growing_lengths_cost_a_bounded_number_of_plans(options):
    fast = wrap(model := llama(), strict=True)
    for length in (3, 4, 9, 17):
        eager_calls = assert_generates(fast, model, inputs=torch.randint(50, (1, length)), **options)
    assert eager_calls == 0 and counts(fast)[0] <= 4


@pytest.mark.slow
def test_padded_batch_and_a_sliding_window():
    model = transformers.MistralForCausalLM(
        transformers.MistralConfig(**SMALL, num_key_value_heads=1, sliding_window=8)
    ).eval()
    fast, mask = wrap(model, strict=True), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    assert assert_generates(fast, model, inputs=torch.randint(50, (2, 4)), attention_mask=mask) <= 5


@pytest.mark.slow
def test_a_peft_model_generates_compiled():
    model = peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    assert assert_generates(wrap(model, strict=True), model, input_ids=torch.randint(50, (1, 4))) == 2


@pytest.mark.hub
def test_pipeline():
    name = "distilbert/distilgpt2"
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    fast = wrap(model, strict=True)
    texts = [
        transformers.pipeline("text-generation", model=one, tokenizer=tokenizer)("Once", **GREEDY)
        for one in (fast, model)
    ]
    assert texts[0] == texts[1] and modcache.report(fast).compiled_calls >= 9
    assert_compiled(fast, ALL_BUT_DECODING)


@pytest.mark.hub
def test_sentence_transformers():
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    fast = wrap(model, strict=True)
    for text in ("Two words", "Now three words", "And one that is a lot longer"):
        torch.testing.assert_close(*(one.encode([text, "Hi"], convert_to_tensor=True) for one in (fast, model)))
    assert modcache.report(fast).compiled_calls == 1
    assert_compiled(fast, 0.99)


def fine_tune(model, folder, **options):
    generator = torch.Generator().manual_seed(0)
    rows = [
        {"input_ids": torch.randint(1000, 2000, (6 + n % 5,), generator=generator).tolist(), "label": n % 2}
        for n in range(12)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.01,
        logging_steps=1,
        report_to=[],
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    with torch.enable_grad():
        trainer.train()
    trainer.save_model()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.hub
@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (True, False), (False, True)])
def test_trainer(tmp_path, lora, checkpointing):
    if lora or checkpointing:  # the published weights, which take several times as long, serve the plain case
        config = transformers.DistilBertConfig(vocab_size=2000, dim=32, hidden_dim=64, n_layers=3, n_heads=2)
        base = transformers.DistilBertForSequenceClassification(config)
    else:
        base = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    plain = copy.deepcopy(base)
    if lora:
        plain = peft.get_peft_model(
            plain, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], lora_dropout=0.1)
        )
    fast = wrap(copy.deepcopy(plain), strict=True)
    losses = [fine_tune(model, tmp_path, gradient_checkpointing=checkpointing) for model in (plain, fast)]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-3)
    assert modcache.report(fast).compiled_calls >= 4
    assert_compiled(fast, ALL_BUT_DRAWS)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path) if lora else type(base).from_pretrained(tmp_path)
    ids = torch.randint(1000, (2, 5))
    torch.testing.assert_close(loaded.eval()(ids).logits, plain.eval()(ids).logits, rtol=1e-3, atol=1e-3)
