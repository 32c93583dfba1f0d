"""Texts to embed and prompts to answer, for any protocol."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy

from torch_modcache.batching.generations import Generation
from torch_modcache.batching.jobs import DONE
from torch_modcache.batching.joining import Call
from torch_modcache.serving.exchange import Exchange
from torch_modcache.serving.protocol import BadMessage
from torch_modcache.serving.service import Service, off_the_loop
from torch_modcache.serving.worker import Result
from torch_modcache.text.chat import Prompt, TextGenerator
from torch_modcache.text.embedding import Embedder
from torch_modcache.text.replies import Reply

_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 64, 1 << 18  # of one request, so that others get their turn


class Piece(NamedTuple):
    prompt: int  # its position
    text: str
    finish_reason: str | None  # "stop" or "length", in the last piece for its prompt


class TextCalls:
    def __init__(self, service: Service) -> None:
        self._service, self._limits, self._text = service, service.limits, service.model.text
        self._embedder = self._text and self._text.embedder
        self._generator = self._text and self._text.generator

    @property
    def embedder(self) -> Embedder:
        if not self._embedder:
            raise BadMessage("this model was not packed as an embedder, with a tokenizer")
        return self._embedder

    @cached_property
    def vector_size(self) -> int:
        config = self.embedder.config
        size: int = self._service.model.entries[config.entry].output_specs[config.output].shape[1]
        return min(size, config.dimensions or size)

    @property
    def generator(self) -> TextGenerator:
        if not self._generator:
            raise BadMessage("this model was not packed as a generator of text, with a tokenizer")
        return self._generator

    async def embed(self, exchange: Exchange, texts: list[str], prompt_name: Any) -> list[numpy.ndarray]:
        embedder, vectors = self.embedder, dict[int, numpy.ndarray]()
        for positions in _in_portions(texts):
            some = [texts[position] for position in positions]
            rows = await off_the_loop(sum(map(len, some)), self._tokens_of, some, prompt_name)
            self._limits.require_few_tokens("a text", 1, max(map(len, rows)))
            exchange.prompt_tokens += sum(map(len, rows))
            results = await self._service.results_of(list(map(self._call_for, rows)))
            vectors.update(zip(positions, (embedder.finished(output)[0] for (output,) in results), strict=True))
        return [vectors[position] for position in range(len(texts))]

    def _tokens_of(self, texts: list[str], prompt_name: Any) -> list[list[int]]:
        """Of a text past the limit, only a part is tokenized. That must hold all that the model would read."""
        config, most = self.embedder.config, self._limits.text_length
        kept = slice(-most, None) if config.truncation_side == "left" else slice(most)
        rows = self.embedder.tokens_of([text[kept] for text in texts], prompt_name)
        for text, row in zip(texts, rows, strict=True):
            if len(row) != config.most_tokens:
                self._limits.require_short_text("a text", len(text))
        return rows

    def _call_for(self, row: list[int]) -> Call:
        assert self._text
        inputs = self.embedder.inputs_for([row])
        return Call(self._text.embedding_plans.fit_for(inputs), inputs, [self.embedder.config.output])

    async def prompt_of_chat(self, messages: Any) -> Prompt:
        self._limits.require_short_text("the chat", length := len(str(messages)))
        return await off_the_loop(length, self.generator.prompt_of_chat, messages)

    async def prompt_of_text(self, text: str) -> Prompt:
        self._limits.require_short_text("the prompt", len(text))
        return await off_the_loop(len(text), self.generator.prompt_of_text, text)

    @contextlib.contextmanager
    def answering(
        self, exchange: Exchange, prompts: list[Prompt], settings: dict[str, Any], stop: Any, owner: str = ""
    ) -> Iterator[AsyncIterator[Piece]]:
        generator, jobs, replies = self.generator, [], []
        for prompt in prompts:
            self._limits.require_few_tokens("the prompt", 1, len(prompt.tokens))
            most = self._service.most_new_tokens(1, len(prompt.tokens))
            request = self._service.checked_request(partial(generator.request, prompt, settings, most), settings)
            jobs.append(Generation(request, owner, prompt.callers_tokens))
            replies.append(generator.reply(prompt, request, stop))
        exchange.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        with self._service.running(jobs) as results:
            yield _pieces(exchange, results, jobs, dict(enumerate(replies)))


async def _pieces(
    exchange: Exchange, results: AsyncIterator[Result], jobs: list[Generation], unfinished: dict[int, Reply]
) -> AsyncIterator[Piece]:
    while unfinished:
        position, tokens = await anext(results)
        if not (reply := unfinished.get(position)):
            continue
        if tokens is not DONE:
            exchange.count_new_tokens(1)
        text = reply.finish() if tokens is DONE else reply.add(tokens[0])
        if tokens is DONE or reply.has_stopped:
            jobs[position].is_cancelled = True
            del unfinished[position]
            yield Piece(position, text, "stop" if reply.has_stopped else "length")
        elif text:
            yield Piece(position, text, None)


def _in_portions(texts: list[str]) -> Iterator[list[int]]:
    """Positions of texts that are about equally long."""
    portion, characters = list[int](), 0
    for position in sorted(range(len(texts)), key=lambda position: -len(texts[position])):
        if len(portion) == _TEXTS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield portion
            portion, characters = [], 0
        portion.append(position)
        characters += len(texts[position])
    yield portion
