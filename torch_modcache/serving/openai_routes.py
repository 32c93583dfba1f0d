"""The routes of OpenAI's API."""

import base64
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any

import numpy
import orjson
from aiohttp import web

from torch_modcache.serving import openai_parameters as parameters
from torch_modcache.serving.exchange import JSON, Exchange
from torch_modcache.serving.json_answers import BYTES_FOR_A_NUMBER, list_of
from torch_modcache.serving.owners import take_owner
from torch_modcache.serving.refusals import BadParameter
from torch_modcache.serving.service import Service, off_the_loop
from torch_modcache.serving.text_calls import Piece, TextCalls
from torch_modcache.text.chat import Prompt

MOST_TEXTS = 2048  # as OpenAI has it
_FOR_EMBEDDING = ("model", "input", "encoding_format", "dimensions", "prompt_name", "user")


class OpenAIRoutes:
    def __init__(self, service: Service, texts: TextCalls) -> None:
        self._service, self._texts = service, texts
        self._model = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "torch-modcache"}

    def handlers(self) -> dict[tuple[str, str], Callable[..., Any]]:
        return {
            ("GET", "/v1/models"): lambda exchange: exchange.send_json({"object": "list", "data": [self._model]}),
            ("GET", "/v1/models/{name}"): lambda exchange: exchange.send_json(self._model),
            ("POST", "/v1/embeddings"): self._embeddings,
            ("POST", "/v1/chat/completions"): self._chat,
            ("POST", "/v1/completions"): self._completions,
        }

    async def _given(self, exchange: Exchange, followed: Collection[str]) -> dict[str, Any]:
        given = parameters.followed_among(await exchange.fields(), followed)
        if given.get("model", name := self._service.name) != name:
            raise web.HTTPNotFound(text=f"this server has only the model {name}")
        return given

    async def _embeddings(self, exchange: Exchange) -> None:
        given, size = await self._given(exchange, _FOR_EMBEDDING), self._texts.vector_size
        texts = [given["input"]] if isinstance(given.get("input"), str) else given.get("input")
        if not (isinstance(texts, list) and 0 < len(texts) <= MOST_TEXTS and all(type(one) is str for one in texts)):
            # Some clients send the tokens of OpenAI's own vocabulary, which would give wrong vectors.
            raise BadParameter("input", f"must be a string or a list of 1 to {MOST_TEXTS} strings, and not tokens")
        if given.get("dimensions", size) != size:
            raise BadParameter("dimensions", f"is not supported by this server, except as {size}")
        if (form := given.get("encoding_format", "float")) not in ("float", "base64"):
            raise BadParameter("encoding_format", "must be float or base64")
        bytes_for_a_number = BYTES_FOR_A_NUMBER if form == "float" else 6
        self._service.limits.require_small_answer(len(texts) * size * bytes_for_a_number, "send fewer texts at once")
        vectors = await self._texts.embed(exchange, texts, given.get("prompt_name"))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), exchange.prompt_tokens)
        data = await off_the_loop(len(texts) * size, _embeddings_as_json, vectors, form)
        answer = {"object": "list", "data": data, "model": self._service.name, "usage": usage}
        await exchange.send([orjson.dumps(answer)], JSON)

    async def _chat(self, exchange: Exchange) -> None:
        given = await self._given(exchange, (*parameters.FOR_GENERATING, "messages"))
        await self._answer(exchange, given, [await self._texts.prompt_of_chat(given.get("messages"))], _ChatForm())

    async def _completions(self, exchange: Exchange) -> None:
        given, limits = await self._given(exchange, (*parameters.FOR_GENERATING, "prompt")), self._service.limits
        listed = given.get("prompt")
        listed = [listed] if isinstance(listed, str) or _are_tokens(listed) else listed
        if not (isinstance(listed, list) and listed and all(type(one) is str or _are_tokens(one) for one in listed)):
            raise BadParameter("prompt", "must be a string, a list of tokens, or a list of those")
        limits.require_few_rows("prompt", len(listed))
        prompts: list[Prompt] = []
        for one in listed:
            prompts.append(await self._texts.prompt_of_text(one) if isinstance(one, str) else Prompt(one, len(one)))
            limits.require_few_tokens("prompt", len(prompts), max(len(prompt.tokens) for prompt in prompts))
        await self._answer(exchange, given, prompts, _TextForm())

    async def _answer(
        self, exchange: Exchange, given: dict[str, Any], prompts: list[Prompt], form: "_TextForm"
    ) -> None:
        streams, wants_usage = parameters.flag_among(given, "stream"), parameters.wants_usage_in_the_stream(given)
        settings, owner = parameters.settings_among(given), take_owner(given)
        head = {"id": form.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": self._service.name}
        head["object"] = form.chunk_object if streams else form.object
        with self._texts.answering(exchange, prompts, settings, given.get("stop"), owner) as pieces:
            if not streams:
                choices = list(map(form.choice, await _whole_replies(pieces, len(prompts))))
                return await exchange.send_json({**head, "choices": choices, "usage": _usage(exchange)})
            head |= {"usage": None} if wants_usage else {}
            async for piece in pieces:
                await exchange.send_event({**head, "choices": [form.chunk(piece)]})
        if wants_usage:
            await exchange.send_event({**head, "choices": [], "usage": _usage(exchange)})
        await exchange.send_event("[DONE]")


class _TextForm:
    id_prefix, object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def choice(self, piece: Piece) -> dict[str, Any]:
        return _choice(piece, text=piece.text)

    def chunk(self, piece: Piece) -> dict[str, Any]:
        return self.choice(piece)


class _ChatForm(_TextForm):
    id_prefix, object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _has_begun = False

    def choice(self, piece: Piece) -> dict[str, Any]:
        return _choice(piece, message={"role": "assistant", "content": piece.text})

    def chunk(self, piece: Piece) -> dict[str, Any]:
        role, self._has_begun = {} if self._has_begun else {"role": "assistant"}, True
        return _choice(piece, delta={**role, "content": piece.text})


def _choice(piece: Piece, **content: Any) -> dict[str, Any]:
    return {"index": piece.prompt, **content, "logprobs": None, "finish_reason": piece.finish_reason}


async def _whole_replies(pieces: AsyncIterator[Piece], count: int) -> list[Piece]:
    replies = [Piece(position, "", None) for position in range(count)]
    async for piece in pieces:
        replies[piece.prompt] = piece._replace(text=replies[piece.prompt].text + piece.text)
    return replies


def _usage(exchange: Exchange) -> dict[str, int]:
    prompt, new = exchange.prompt_tokens, exchange.new_tokens
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _are_tokens(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(one) is int and 0 <= one < 2**31 for one in value)


def _embeddings_as_json(vectors: list[numpy.ndarray], form: str) -> list[dict[str, Any]]:
    def written(vector: numpy.ndarray) -> Any:
        if form == "float":
            return orjson.Fragment(list_of(vector))
        return base64.b64encode(vector.tobytes()).decode()

    return [{"object": "embedding", "index": n, "embedding": written(vector)} for n, vector in enumerate(vectors)]
