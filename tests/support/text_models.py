"""A small chat model and a small embedder with real tokenizers, packed once in each process."""

import functools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers
from helpers import TESTS, wrap
from language_models import language_model, prompt

import torch_modcache as modcache
from torch_modcache.huggingface import cache_to_go_on_from

KEY = TESTS / "formats" / "not-secret.key"
CORPUS = ["the quick brown fox jumps over the lazy dog", "user assistant system hello world, how are you?"] * 3
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
_FOLDER = tempfile.TemporaryDirectory()


class Packed(NamedTuple):
    path: Path
    model: Any
    tokenizer: Any


def chat_tokenizer(template=TEMPLATE):
    inner = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>"]
    inner.train_from_iterator(CORPUS, 300, special_tokens=special, show_progress=False)
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    inner = tokenizers.Tokenizer.from_str(inner.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def warmed_for_a_server(model, **options):
    """With only the plans that a server uses, which is quicker than a whole warm-up."""
    fast, short = wrap(model, strict=True, **options), {"max_new_tokens": 3, "min_new_tokens": 3}
    first = fast.generate(**prompt(1, 5), **short, return_dict_in_generate=True)
    more = torch.cat([first.sequences, prompt(1, 4)["input_ids"]], 1)
    fast.generate(more, attention_mask=torch.ones_like(more), **cache_to_go_on_from(first), **short)
    fast.generate(**prompt(3, 7, 2), **short)
    return fast


@functools.cache
@torch.no_grad()
def chat_model():
    tokenizer, path = chat_tokenizer(), Path(_FOLDER.name, "chat.enc")
    torch.manual_seed(0)
    model = language_model("llama", vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=2048)
    modcache.pack(warmed_for_a_server(model), path, KEY, tokenizer=tokenizer)
    return Packed(path, model, tokenizer)


def expected_reply(packed, messages, **settings):
    inputs = packed.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    ids = torch.tensor([inputs["input_ids"]])
    new = packed.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :]
    return packed.tokenizer.decode(new, skip_special_tokens=True)


def word_tokenizer():
    inner = tokenizers.BertWordPieceTokenizer()
    inner.train_from_iterator(CORPUS, 100, show_progress=False)
    inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    inner = tokenizers.Tokenizer.from_str(inner.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", model_max_length=40)


def bert(tokenizer):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
    return transformers.BertModel(config).eval()


def sentence_transformer(folder, **options):
    import sentence_transformers

    torch.manual_seed(0)
    (tokenizer := word_tokenizer()).save_pretrained(folder)
    bert(tokenizer).save_pretrained(folder)
    return sentence_transformers.SentenceTransformer(str(folder), device="cpu", **options)


@functools.cache
@torch.no_grad()
def embedder():
    folder = Path(_FOLDER.name, "embedder")
    model = sentence_transformer(folder, prompts={"query": "how are ", "document": ""})
    fast = wrap(model, dynamic=True, strict=True)
    for texts in (["the fox"], ["the fox", "hello", "the lazy dog jumps"]):
        fast.encode(texts)
    modcache.pack(fast, path := folder / "embedder.enc", KEY)
    return Packed(path, model, model.tokenizer)


def texts(count):
    words = " ".join(CORPUS).split()
    return [" ".join(words[number % 7 : number % 7 + 1 + number * 5 % 23]) for number in range(count)]


def said(text):
    return [{"role": "user", "content": text}]
