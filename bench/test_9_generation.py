"""Generation beside llama.cpp, and Whisper beside CTranslate2."""

import functools
import statistics
import time

import llama_peer
import pytest
import speech_peer
import torch
import transformers
from figures import FIGURES, run_script, steady
from language_models import SMOL, language_model, perplexity, real_text, token_times

import torch_modcache as modcache

FILE_TYPES = {"as loaded": "F16", "int8": "Q8_0", "int4": "Q4_0"}
BYTES_OF_A_WEIGHT = {"bf16": 2, "unchanged": 2, "int8": 1, "int8 weights": 1, "int4": 0.5 + 2 / 32}
SMALL, LARGE = "SmolLM2-135M", "1B"
CASES = [(SMALL, 1, 256), (SMALL, 1, 2048), (SMALL, 8, 256), (LARGE, 1, 256)]  # a model, a batch and a prompt's length
TOKENS, TURNS = 33, 3


@functools.cache
def bandwidth():
    """In bytes a second, from summing far more numbers than the processor's caches hold."""
    numbers, seconds = torch.rand(2**28), []
    for _ in range(10):
        start = time.perf_counter()
        numbers.sum()
        seconds.append(time.perf_counter() - start)
    return numbers.nbytes / statistics.median(seconds)


def wrapped(model, precision):
    lowered = None if precision == "as loaded" else precision
    return modcache.wrap(model, precision=lowered, background=False, strict=True)


def gguf_of(caches, name, precision):
    (folder := caches / name).mkdir(exist_ok=True)
    return llama_peer.gguf_of(language_model(name), FILE_TYPES[precision], folder)


def bytes_for_a_token(model, fast, positions):
    precision, config = modcache.report(fast).precision, model.config
    linears = {name: one.weight for name, one in model.named_modules() if isinstance(one, torch.nn.Linear)}
    layers = {**precision.layers, "lm_head": precision.layers["model.embed_tokens"]} if precision else {}
    weights = sum(weight.numel() * BYTES_OF_A_WEIGHT[layers.get(name, "bf16")] for name, weight in linears.items())
    return weights + positions * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2 * 2


@pytest.mark.parametrize("precision", FILE_TYPES)
@pytest.mark.parametrize(("name", "batch", "length"), CASES)
def test_tokens_a_second(record, caches, name, batch, length, precision):
    model, ids = language_model(name), real_text(batch, length)
    fast = wrapped(model, precision)
    for _ in range(2):
        token_times(fast, ids[:, :32], 3)
    peers = [llama_peer.Llama(gguf_of(caches, name, precision), batch, length, flash) for flash in (False, True)]
    ways = [functools.partial(token_times, fast), *(peer.token_times for peer in peers)]
    turns = [[way(ids, TOKENS) for way in ways] for _ in range(TURNS if batch * length <= 256 else TURNS - 1)]
    for peer in peers:
        peer.close()
    by_way = list(zip(*turns, strict=True))
    prompts = [batch * length / statistics.median(times[1] - times[0] for times in way) for way in by_way]
    decodes = [batch * (TOKENS - 1) / statistics.median(times[-1] - times[1] for times in way) for way in by_way]
    record("a token", [batch / decodes[0]])
    assert modcache.report(fast).eager_calls == 2
    title = f"{name}, {batch} x {length}"
    for stage, (ours, *theirs) in {"Decoding": decodes, "Reading the prompt": prompts}.items():
        row = {"modcache": ours, "llama.cpp": max(theirs), "vs llama.cpp": ours / max(theirs)}
        FIGURES[f"{stage}, {title}, tokens a second"][precision] = row
    read = decodes[0] / batch * bytes_for_a_token(model, fast, batch * (length + TOKENS // 2))
    FIGURES[f"Decoding, {title}, tokens a second"][precision] |= {
        "share of bandwidth (%)": 100 * read / bandwidth(),
        "bandwidth (GB/s)": bandwidth() / 1e9,
    }


@functools.cache
def plain_perplexity():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return perplexity(lambda row: model(row[None]).logits[0], real_text(12, 512))


@pytest.mark.parametrize("precision", FILE_TYPES)
def test_perplexity(record, caches, precision):
    ids, fast = real_text(12, 512), wrapped(language_model(SMALL), precision)
    modcache.warmup(fast, ids[:1])
    ours = perplexity(lambda row: fast(row[None]).logits[0], ids)
    peer = llama_peer.Llama(gguf_of(caches, SMALL, precision), 1, 512, False)
    theirs = perplexity(lambda row: torch.from_numpy(peer.logits([row.tolist()], for_every_token=True)), ids)
    peer.close()
    record("perplexity", [ours])
    assert modcache.report(fast).eager_calls == 0
    FIGURES["Perplexity above float32's (%)"][precision] = {
        "modcache": 100 * (ours / plain_perplexity() - 1),
        "llama.cpp": 100 * (theirs / plain_perplexity() - 1),
        "float32's": plain_perplexity(),
    }


def test_whisper(record, caches):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(speech_peer.WHISPER)
    features, fast = speech_peer.thirty_seconds(), wrapped(model, "int8")
    lengths = {"max_new_tokens": speech_peer.TOKENS, "min_new_tokens": speech_peer.TOKENS}
    ways = {
        "modcache": functools.partial(fast.generate, features, language="en", task="transcribe", **lengths),
        "CTranslate2": speech_peer.transcriber(features, caches / "whisper"),
    }
    for _ in range(3):
        ways["modcache"]()
    record("whisper-tiny", steady("Transcribing 30 s in int8", "whisper-tiny", ways, 10)["modcache"])


def test_first_token():
    def first_token(peer):
        _, *starts = (run_script("start.py", "SmolLM2-135M as loaded", peer, "token") for _ in range(3))
        assert not any(start.get("work") for start in starts)
        return statistics.median(start["first"] for start in starts)

    theirs = first_token("torch.compile")
    for peer in ("modcache", "modcache, int8", "modcache, int4"):
        ours = first_token(peer)
        row = {"modcache (s)": ours, "torch.compile (s)": theirs, "vs torch.compile": theirs / ours}
        FIGURES["First token of a new process"][peer] = row
