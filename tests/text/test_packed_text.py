"""`encode` and `chat` of a packed model give what the plain model gives."""

import pytest
import torch
from helpers import Forward, mlp, run_script, wrap
from text_models import (
    KEY,
    bert,
    chat_model,
    embedder,
    expected_reply,
    said,
    sentence_transformer,
    texts,
    word_tokenizer,
)

import torch_modcache as modcache

pytestmark = pytest.mark.slow


def assert_compiled(run):
    assert modcache.report(run).compiled_calls > 0 == modcache.report(run).eager_calls


def test_encode():
    path, model, _ = embedder()
    run, given = modcache.load(path, KEY), [*texts(150), "", " HELLO\r\n", "the fox " * 500]
    for options in ({}, {"prompt_name": "query"}):
        torch.testing.assert_close(run.encode(given, **options), model.encode(given, convert_to_tensor=True, **options))
    torch.testing.assert_close(run.encode("the fox"), run.encode(iter(["the fox"]))[0])
    assert len(run.encode([])) == 0 and not hasattr(run, "chat")
    assert_compiled(run)
    for bad, cause in (({"texts": [b"fox"]}, "strings"), ({"texts": "fox", "prompt_name": "other"}, "'query'")):
        with pytest.raises(modcache.InputMismatchError, match=cause):
            run.encode(**bad)


def test_a_default_prompt_and_fewer_dimensions(tmp_path):
    model = sentence_transformer(tmp_path, prompts={"query": "hello "}, default_prompt_name="query", truncate_dim=5)
    fast = wrap(model, dynamic=True)
    for count in (1, 3):
        fast.encode(texts(count))
    modcache.pack(fast, tmp_path / "model.enc", KEY)
    vectors = modcache.load(tmp_path / "model.enc", KEY).encode(texts(9))
    torch.testing.assert_close(vectors, model.encode(texts(9), convert_to_tensor=True))


def test_a_sentence_transformer_that_encodes_in_its_own_way_is_packed_without_text(tmp_path):
    model = sentence_transformer(tmp_path)
    fast = wrap(model, dynamic=True)
    for count in (1, 3):
        fast.encode(texts(count))
    model.encode = lambda *args, **kwargs: type(model).encode(model, *args, **kwargs) * 2
    for count in (1, 3):
        type(model).encode(fast, texts(count))
    with pytest.warns(modcache.ModcacheWarning, match="has no encode, because .* other vectors"):
        modcache.pack(fast, tmp_path / "model.enc", KEY)
    assert not hasattr(modcache.load(tmp_path / "model.enc", KEY), "encode")


def test_a_module_of_ones_own_with_a_tokenizer(tmp_path):
    tokenizer = word_tokenizer()
    model = Forward(lambda self, **inputs: self.bert(**inputs).last_hidden_state[:, 0], bert=bert(tokenizer)).eval()
    fast, inputs = wrap(model, dynamic=True), tokenizer(texts(3), padding=True, return_tensors="pt")
    fast(**inputs)
    with pytest.warns(modcache.ModcacheWarning) as caught:
        modcache.pack(fast, tmp_path / "model.enc", KEY, tokenizer=tokenizer)
    assert any("encode will refuse some texts" in str(one.message) for one in caught)
    torch.testing.assert_close(modcache.load(tmp_path / "model.enc", KEY).encode(texts(3)), model(**inputs))


def test_a_tokenizer_that_cannot_serve_is_refused(tmp_path):
    modcache.warmup(fast := wrap(mlp()), torch.ones(1, 8))
    for tokenizer, cause in ((word_tokenizer(), "no plan takes text"), ("gpt2", "a str cannot be sealed")):
        with pytest.raises(modcache.ModcacheError, match=cause):
            modcache.pack(fast, tmp_path / "model.enc", KEY, tokenizer=tokenizer)
    assert not (tmp_path / "model.enc").exists()


def test_chat():
    run = modcache.load((packed := chat_model()).path, KEY)
    messages = [{"role": "system", "content": "hello"}, *said("the fox"), {"role": "assistant", "content": "dog"}]
    expected = expected_reply(packed, messages, max_new_tokens=30)
    assert run.chat(messages, max_new_tokens=30) == expected and len(expected) > 20
    pieces = list(run.chat(messages, max_new_tokens=30, stream=True))
    assert "".join(pieces) == expected and len(pieces) > 5 and all(pieces)
    assert run.chat(messages, stop=expected[12:15]) == expected.split(expected[12:15])[0]
    torch.manual_seed(3)
    sampled = expected_reply(packed, messages, max_new_tokens=30, do_sample=True, temperature=0.8)
    assert run.chat(messages, max_new_tokens=30, temperature=0.8, seed=3) == sampled != expected
    assert_compiled(run)
    for settings, cause in (({"max_new_tokens": 2048}, "context of 2048"), ({"stop": [""]}, "stop")):
        with pytest.raises(modcache.InputMismatchError, match=cause):
            run.chat(messages, stream=True, **settings)
    assert not hasattr(run, "encode")


def test_text_needs_no_transformers_and_is_not_in_the_clear(tmp_path):
    chat, embedding = chat_model(), embedder()
    assert b"assistant" not in chat.path.read_bytes()
    source = f"""
        reply = modcache.load("{chat.path}", "{KEY}").chat({said("the fox")}, max_new_tokens=9)
        vector = modcache.load("{embedding.path}", "{KEY}").encode("the fox").tolist()
        heavy = [name for name in ("transformers", "sentence_transformers", "torch._dynamo") if name in sys.modules]
        print(json.dumps({{"reply": reply, "vector": vector, "heavy": heavy}}))
    """
    result = run_script(tmp_path / "script.py", source)
    assert (result["reply"], result["heavy"]) == (expected_reply(chat, said("the fox"), max_new_tokens=9), [])
    torch.testing.assert_close(
        torch.tensor(result["vector"]), embedding.model.encode("the fox", convert_to_tensor=True)
    )
