"""The sealed server with many callers of text, on models that `torch-modcache pack` has packed in int8."""

import asyncio
import contextlib
import itertools
import os
import random
import statistics
import time
from pathlib import Path

import numpy
import pytest
import transformers
from callers import (
    embedding,
    embeddings_from_bare_clients,
    in_parallel,
    post,
    resident_megabytes,
    served,
    streamed_chat,
)
from deployed import paragraphs
from figures import FIGURES, MODELS
from language_models import SMOL, language_model
from llama_peer import gguf_of, llama_server

import torch_modcache as modcache
from torch_modcache.cli import main

CHATS, CLIENTS, ROUNDS = 8, 32, 3
REQUESTS = 10_000
WORDS = {"mostly short": [6, 12, 25, 50, 100], "of any length": range(3, 181)}  # MiniLM reads about 180


@pytest.fixture(scope="module")
def packed(caches):
    """$BENCH_PACKED may name a folder that keeps the files between runs."""
    folder = Path(os.environ.get("BENCH_PACKED", caches))
    if not (key := folder / "text.key").exists():
        modcache.generate_key().save(key)

    def pack(name):
        if not (path := folder / f"{name}.enc").exists():
            assert main(["pack", MODELS[name][0], str(path), "--key-file", str(key), "--precision", "int8"]) == 0
        return path, key

    return pack


def mixed_texts(count, seed=0, words=WORDS["mostly short"]):
    draw, source = random.Random(seed), " ".join(paragraphs()).split()
    starts = (draw.randrange(len(source) - max(words)) for _ in range(count))
    return [" ".join(source[start : start + draw.choice(words)]) for start in starts]


def chats(count, seed):
    """No two are alike, so no server can answer from its memory. The replies have 64 to 192 tokens."""
    for number, text in enumerate(mixed_texts(count, seed)):
        question = f"{seed}.{number}: Explain this in detail. {text}"
        yield {"messages": [{"role": "user", "content": question}], "max_tokens": (64, 160, 96, 192, 128)[number % 5]}


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.95, "top_k": 40}], ids=str)
def test_eight_chats(record, packed, caches, sampling):
    (folder := caches / "with a vocabulary").mkdir(exist_ok=True)
    gguf = gguf_of(language_model("SmolLM2-135M"), "Q8_0", folder, transformers.AutoTokenizer.from_pretrained(SMOL))
    seeds, speeds = itertools.count(), {}
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(served(*packed("SmolLM2-135M")))[1]
        servers = {"modcache": ours}
        for flash in ("on", "off"):
            servers[f"llama-server, flash attention {flash}"] = stack.enter_context(llama_server(gguf, CHATS, flash))

        def tokens_a_second(address, clients, seed):
            def whole(body):
                return {"min_new_tokens": body["max_tokens"]} if address == ours else {"ignore_eos": True}

            bodies = [{**body, **sampling, **whole(body)} for body in chats(5 * clients, seed)]
            answers, seconds = in_parallel(address, clients, streamed_chat, bodies)
            assert [tokens for _, tokens in answers] == [body["max_tokens"] for body in bodies]
            return sum(tokens for _, tokens in answers) / seconds

        for clients in (1, CHATS) * (ROUNDS - 1):
            seed = next(seeds)
            for name, address in servers.items():
                speeds.setdefault((name.partition(",")[0], clients), {}).setdefault(name, [])
                speeds[name.partition(",")[0], clients][name].append(tokens_a_second(address, clients, seed))
    best = {key: max(map(statistics.median, ways.values())) for key, ways in speeds.items()}
    record("eight chats", [1 / speed for speed in speeds["modcache", CHATS]["modcache"]])
    FIGURES["Chats at once, in tokens a second"]["sampled" if sampling["temperature"] else "greedy"] = {
        **{f"{name}, {clients}": speed for (name, clients), speed in best.items()},
        "vs one chat": best["modcache", CHATS] / best["modcache", 1],
        "vs llama-server": best["modcache", CHATS] / best["llama-server", CHATS],
    }


@pytest.mark.parametrize("mix", WORDS)
def test_embedding_for_many_clients(record, packed, mix):
    local, texts, speeds = modcache.load(*packed("MiniLM-L6")), mixed_texts(1024, words=WORDS[mix]), []
    with served(*packed("MiniLM-L6")) as (_, address):
        for _ in range(2 * ROUNDS):
            start, expected = time.perf_counter(), local.encode(texts).numpy()
            seconds = {"local": time.perf_counter() - start}
            vectors, seconds["served"] = embeddings_from_bare_clients(address, CLIENTS, texts)
            seconds["served to aiohttp"] = in_parallel(address, CLIENTS, embedding, texts)[1]
            speeds.append({name: len(texts) / taken for name, taken in seconds.items()})
            assert (numpy.stack(vectors) * expected).sum(1).min() > 0.99
    del speeds[0]  # in which both sides have checked their code
    record("texts for many clients", [1 / one["served"] for one in speeds])
    FIGURES["32 clients of MiniLM, in texts a second"][mix] = {
        "tokens in a text": statistics.mean(map(len, local._contents.text.embedder.tokens_of(texts))),
        **{name: statistics.median(one[name] for one in speeds) for name in seconds},
        "vs local": statistics.median(one["served"] / one["local"] for one in speeds),
        "vs local, with aiohttp": statistics.median(one["served to aiohttp"] / one["local"] for one in speeds),
    }


QUESTIONS = {
    f"What is the capital of {country}?": city
    for country, city in {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}.items()
}


async def vanish(session, path, body, seconds):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds), post(session, path, body) as response:
            await response.read()


def test_mixed_requests_with_clients_that_vanish(record, packed):
    """Both servers are busy at once. An answer is right if it is the one for its own request."""
    texts, draw = mixed_texts(500), random.Random(0)
    expected = modcache.load(*packed("MiniLM-L6")).encode(texts).numpy()
    with (
        served(*packed("MiniLM-L6")) as (embedder, of_embedder),
        served(*packed("SmolLM2-135M"), "--chat-memory", "64MiB") as (generator, of_generator),
    ):

        async def ask(session, request):
            kind, number, user = request
            question = list(QUESTIONS)[number % len(QUESTIONS)]
            chat = {"messages": [{"role": "user", "content": question}], "max_tokens": 12, "user": user}
            if kind == "embed":
                return await embedding(session, texts[number]) @ expected[number] > 0.99
            if kind == "refused":
                async with post(session, "/v1/embeddings", {"input": [[number]]}) as response:
                    return response.status == 400
            if kind == "leaves an embedder":
                return await vanish(session, "/v1/embeddings", {"input": texts[number:][:20]}, number / 5000)
            async with type(session)(f"http://{of_generator}") as own:
                if kind == "chat":
                    return QUESTIONS[question] in (await streamed_chat(own, chat))[0]
                long = {"prompt": texts[number], "max_tokens": 500, "min_new_tokens": 500, "stream": True}
                return await vanish(own, "/v1/completions", long, number / 1000)

        def requests(count):
            shares = {"embed": 70, "chat": 15, "leaves an embedder": 5, "leaves a chat": 5, "refused": 5}
            kinds = draw.choices(list(shares), list(shares.values()), k=count)
            return [(kind, draw.randrange(500), str(draw.randrange(1000))) for kind in kinds]

        in_parallel(of_embedder, CLIENTS, ask, requests(1000))
        memory, answers, seconds = [], [], 0
        for _ in range(10):
            some, taken = in_parallel(of_embedder, CLIENTS, ask, requests(REQUESTS // 10))
            answers, seconds = answers + some, seconds + taken
            memory.append([resident_megabytes(embedder), resident_megabytes(generator)])
    record("mixed requests", [seconds])
    right, gone = sum(map(bool, answers)), sum(answer is None for answer in answers)
    FIGURES["Mixed requests"]["answers"] = {"right": right, "vanished": gone, "wrong": REQUESTS - right - gone}
    for name, megabytes in zip(("MiniLM-L6", "SmolLM2-135M"), zip(*memory, strict=True), strict=True):
        FIGURES["Memory after each thousand (MB)"][name] = dict(zip("123456789X", map(round, megabytes), strict=True))
    assert right + gone == REQUESTS
