"""The routes of the Open Inference Protocol (KServe v2)."""

from collections.abc import Callable
from typing import Any

from torch_modcache.batching.jobs import DONE
from torch_modcache.serving import protocol
from torch_modcache.serving.exchange import Exchange
from torch_modcache.serving.json_answers import encode_answer
from torch_modcache.serving.owners import take_owner
from torch_modcache.serving.protocol import BadMessage, Message
from torch_modcache.serving.service import Service, off_the_loop
from torch_modcache.serving.tensor_calls import Asked, TensorCalls
from torch_modcache.serving.text_calls import TextCalls
from torch_modcache.version import __version__

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_NO_SETTINGS = ("id", "text_input", "messages", "parameters", "stream", "model_name", "model_version")


class KServeRoutes:
    def __init__(self, service: Service, texts: TextCalls) -> None:
        self._service, self._texts, self._tensors = service, texts, TensorCalls(service)

    def handlers(self) -> dict[tuple[str, str], Callable[..., Any]]:
        found: dict[tuple[str, str], Callable[..., Any]] = {("GET", "/v2"): self._about_the_server}
        for model in MODEL_PATHS:
            found["GET", model] = self._about_the_model
            found["POST", f"{model}/infer"] = self._infer
            found["POST", f"{model}/generate"] = self._generate
            found["POST", f"{model}/generate_stream"] = self._generate_stream
        return found

    async def _about_the_server(self, exchange: Exchange) -> None:
        about = {"name": "torch-modcache", "version": __version__, "extensions": ["binary_tensor_data", "generate"]}
        await exchange.send_json({**about, "models": [self._service.name]})

    async def _about_the_model(self, exchange: Exchange) -> None:
        await exchange.send_json(self._tensors.metadata())

    async def _infer(self, exchange: Exchange) -> None:
        body, header_length = await exchange.body(), exchange.request.headers.get(protocol.HEADER_LENGTH)
        message = await off_the_loop(len(body) // 16, protocol.decode, body, header_length, "inputs")
        if self._tensors.wants_tokens(message):
            result, asked = await self._sequences(exchange, message)
        else:
            call, asked = self._tensors.call_for(message)
            (outputs,) = await self._service.results_of([call])
            result = self._tensors.result_of(message, call, asked, outputs)
        answer = Message({**self._naming(message.fields), **result.fields}, result.tensors)
        as_json = [name for name, one in asked.items() if one.is_json]
        size = sum(answer.tensors[name].numel() for name in as_json)
        await exchange.send(*await off_the_loop(size, encode_answer, answer, as_json))

    async def _sequences(self, exchange: Exchange, message: Message) -> tuple[Message, dict[str, Asked]]:
        asked, job = self._tensors.asked_among({"sequences": 0}, message), self._tensors.generation_for(message)
        exchange.prompt_tokens, columns = job.request.mask.numel(), []
        with self._service.running([job]) as results:
            async for _, tokens in results:
                if tokens is not DONE:
                    exchange.count_new_tokens(len(tokens))
                    columns.append(tokens)
        return self._tensors.sequences_of(job, columns), asked

    async def _generate(self, exchange: Exchange) -> None:
        fields = await exchange.fields()
        with await self._answering(exchange, fields) as pieces:
            text = "".join([piece.text async for piece in pieces])
        await exchange.send_json({**self._naming(fields), "text_output": text})

    async def _generate_stream(self, exchange: Exchange) -> None:
        body, header_length = await exchange.body(), exchange.request.headers.get(protocol.HEADER_LENGTH)
        if header_length is not None:
            return await self._stream_tokens(exchange, protocol.decode(body, header_length, "inputs"))
        if "inputs" in (fields := protocol.parse_object(body)):
            return await self._stream_tokens(exchange, protocol.message_of(fields, "inputs"))
        with await self._answering(exchange, fields) as pieces:
            async for piece in pieces:
                end = {"done": True} if piece.finish_reason else {}
                await exchange.send_event({**self._naming(fields), "text_output": piece.text, **end})

    async def _stream_tokens(self, exchange: Exchange, message: Message) -> None:
        job = self._tensors.generation_for(message)
        exchange.prompt_tokens = job.request.mask.numel()
        with self._service.running([job]) as results:
            async for _, tokens in results:
                if tokens is not DONE:
                    exchange.count_new_tokens(len(tokens))
                await exchange.send_event({"done": True} if tokens is DONE else {"tokens": tokens})

    async def _answering(self, exchange: Exchange, fields: dict[str, Any]) -> Any:
        """Triton's clients put the settings beside the text, and KServe's in `parameters`."""
        given = {**fields, **protocol.parameters_of(fields)}
        settings = {name: value for name, value in given.items() if name not in _NO_SETTINGS}
        if "max_tokens" in settings:
            settings["max_new_tokens"] = settings.pop("max_tokens")
        if isinstance(text := fields.get("text_input"), str) == ("messages" in fields):
            raise BadMessage("the request needs either the string text_input, or messages")
        texts = self._texts
        prompt = await (
            texts.prompt_of_text(text) if isinstance(text, str) else texts.prompt_of_chat(fields["messages"])
        )
        stop, owner = settings.pop("stop", None), take_owner(settings)
        return texts.answering(exchange, [prompt], settings, stop, owner)

    def _naming(self, fields: dict[str, Any]) -> dict[str, Any]:
        own = {"model_name": self._service.name, "model_version": "1"}
        return own | ({"id": fields["id"][:256]} if isinstance(fields.get("id"), str) else {})
