"""One request and its answer. A caller who stops sending or reading is dropped."""

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from aiohttp import web

from torch_modcache.serving import protocol
from torch_modcache.serving.limits import Limits
from torch_modcache.serving.protocol import BadMessage
from torch_modcache.serving.refusals import Refusal

JSON = {"Content-Type": "application/json"}  # KServe's client takes no charset after it
_PART = 64 << 10


class Exchange:
    def __init__(self, request: web.Request, limits: Limits) -> None:
        self.request, self._limits, self._start = request, limits, time.perf_counter()
        self.response: web.StreamResponse | None = None
        self.prompt_tokens = self.new_tokens = 0
        self.seconds_to_first_token: float | None = None

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def count_new_tokens(self, count: int) -> None:
        self.new_tokens += count
        self.seconds_to_first_token = self.seconds_to_first_token or self.seconds

    async def body(self) -> bytes:
        seconds = self._limits.client_seconds
        try:
            async with contextlib.nullcontext() if self.request.content.is_eof() else asyncio.timeout(seconds):
                return await self.request.read()
        except TimeoutError:
            raise web.HTTPRequestTimeout(text=f"the body did not arrive within {seconds:g} s") from None
        except web.RequestPayloadError:
            raise BadMessage("the body is not encoded as its headers say") from None

    async def fields(self) -> dict[str, Any]:
        return protocol.parse_object(await self.body())

    async def send(self, parts: Sequence[bytes | memoryview], headers: Mapping[str, str], status: int = 200) -> None:
        if (size := sum(map(len, parts))) <= _PART:  # which never has to wait
            self.response = web.Response(body=b"".join(parts), headers=headers, status=status)
            return
        self.response = response = web.StreamResponse(headers=headers, status=status)
        response.content_length = size
        await response.prepare(self.request)
        for part in parts:
            for start in range(0, len(part), _PART):
                await self._in_time(response.write(memoryview(part)[start : start + _PART]))
                await asyncio.sleep(0)  # a caller who reads quickly would hold up all others
        await self._in_time(response.write_eof())

    async def send_json(self, data: Any, status: int = 200) -> None:
        await self.send([json.dumps(data).encode()], JSON, status)

    async def send_event(self, data: Any) -> None:
        """A server-sent event. A string goes as it is."""
        if self.response is None:
            headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            self.response = web.StreamResponse(headers=headers)
            await self.response.prepare(self.request)
        text = data if isinstance(data, str) else json.dumps(data)
        await self._in_time(self.response.write(f"data: {text}\n\n".encode()), len(text) < _PART // 2)

    async def refuse(self, refusal: Refusal) -> None:
        """A stream that has begun ends with the error."""
        data = refusal.to_json(for_openai=self.request.path.startswith("/v1/"))
        await (self.send_json(data, refusal.status) if self.response is None else self.send_event(data))

    async def _in_time(self, writing: Awaitable[None], is_short: bool = False) -> None:
        transport = self.request.transport
        if is_short and transport and not transport.get_write_buffer_size():  # it cannot have to wait
            return await writing
        try:
            async with asyncio.timeout(self._limits.client_seconds):
                await writing
        except TimeoutError:
            if transport:
                transport.abort()
            raise ConnectionAbortedError from None
