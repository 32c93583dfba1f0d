"""The HTTP side of `torch-modcache serve`."""

import asyncio
import contextlib
import hmac
import json
import logging
import os
import signal
import socket
import stat
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from aiohttp import web

from torch_modcache.devices.device import is_out_of_memory
from torch_modcache.errors import ExpiredError, InputMismatchError, ModcacheError, NoDeviceError
from torch_modcache.serving import protocol
from torch_modcache.serving.addresses import Address
from torch_modcache.serving.permission import Permission
from torch_modcache.serving.protocol import BadMessage, Message
from torch_modcache.serving.service import Service
from torch_modcache.version import __version__

logger = logging.getLogger("torch_modcache")
_SECONDS_FOR_A_BODY, _SECONDS_TO_FINISH = 60, 600
_LONGEST_ERROR = 2000


class Limits(NamedTuple):
    request_bytes: int
    requests: int  # in flight


class Server:
    def __init__(self, service: Service, permission: Permission, token: str | None, limits: Limits) -> None:
        self._service, self._permission, self._token, self._limits = service, permission, token, limits
        # One thread, since each call uses all the cores. Generations take turns with other calls token by token.
        self._worker = ThreadPoolExecutor(1, "modcache serving")
        self._in_flight = 0

    async def serve(self, address: Address) -> None:
        """Until SIGTERM or Ctrl-C, and then until the calls in flight have their answers."""
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        quiet = logging.Logger("aiohttp", logging.CRITICAL)  # it would log a traceback for each malformed request
        runner = web.AppRunner(self._application(), access_log=None, logger=quiet, shutdown_timeout=_SECONDS_TO_FINISH)
        await runner.setup()
        site = web.SockSite(runner, listener := _listener(address))
        await site.start()
        bound = address if address.path else address._replace(port=listener.getsockname()[1])
        print(f"Serving {self._service.name} at {bound}.", flush=True)
        await stopping.wait()
        await site.stop()
        # A body that is still arriving is in flight too, and aiohttp's own shutdown would stop reading it.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_FINISH):
                self._limits = self._limits._replace(requests=0)
                while self._in_flight:
                    await asyncio.sleep(0.01)
        await runner.cleanup()
        if address.path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address.path)

    def _application(self) -> web.Application:
        application = web.Application(middlewares=[self._guarded], client_max_size=self._limits.request_bytes)
        routes = [web.get("/v2/health/live", self._live), web.get("/v2/health/ready", self._ready)]
        routes.append(web.get("/v2", self._about_the_server))
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [web.get(model, self._about_the_model), web.get(f"{model}/ready", self._ready)]
            routes += [web.post(f"{model}/infer", self._infer), web.post(f"{model}/generate_stream", self._stream)]
        application.add_routes(routes)
        return application

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Callable[..., Any]) -> Any:
        try:
            self._admit(request)
            return await handler(request)
        except Exception as error:
            status, body = _refusal(error)
            return web.json_response(body, status=status)

    def _admit(self, request: web.Request) -> None:
        if request.path.startswith("/v2/health/"):  # a cluster's probes have no token
            return
        if self._token:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
                raise web.HTTPUnauthorized(text="this server needs its token, as Authorization: Bearer TOKEN")
        elif "Origin" in request.headers:  # any web page can send a request to a local port
            raise web.HTTPForbidden(text="a web page needs a server with a token")
        name = self._service.name
        if (request.match_info.get("name", name), request.match_info.get("version", "1")) != (name, "1"):
            raise web.HTTPNotFound(text=f"this server has only the model {name}, in version 1")

    async def _live(self, _: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, _: web.Request) -> web.Response:
        self._permission.require()
        return web.json_response({"name": self._service.name, "ready": True})

    async def _about_the_server(self, _: web.Request) -> web.Response:
        about = {"name": "torch-modcache", "version": __version__, "extensions": ["binary_tensor_data"]}
        return web.json_response({**about, "models": [self._service.name]})

    async def _about_the_model(self, _: web.Request) -> web.Response:
        return web.json_response(self._service.metadata())

    async def _infer(self, request: web.Request) -> web.Response:
        async with self._taken_in(request) as message:
            if self._service.wants_tokens(message):
                tokens = [token async for token in self._tokens(request, message)]
                result = self._service.with_prompt(message, tokens)
            else:
                result = await self._on_the_worker(self._service.call, message)
            body, headers = _response_to(message, result, self._service.name)
        return web.Response(body=body, headers=headers)

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        """Server-sent events, each with the next token of every row."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        async with self._taken_in(request) as message:
            last: dict[str, Any] = {"done": True}
            try:
                async for token in self._tokens(request, message):
                    await response.prepare(request)
                    await response.write(_event({"tokens": token.tolist()}))
            except ConnectionError:  # the caller has read enough
                return response
            except Exception as error:
                if not response.prepared:
                    raise
                last = _refusal(error)[1]
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                await response.write(_event(last))
        return response

    async def _tokens(self, request: web.Request, message: Message) -> AsyncIterator[torch.Tensor]:
        tokens = self._service.tokens(message)
        while request.transport and (token := await self._on_the_worker(next, tokens, None)) is not None:
            yield token

    @contextlib.asynccontextmanager
    async def _taken_in(self, request: web.Request) -> AsyncIterator[Message]:
        self._permission.require()
        if (request.content_length or 0) > (most := self._limits.request_bytes):
            raise web.HTTPRequestEntityTooLarge(most, request.content_length or 0)
        if not self._limits.requests:
            raise web.HTTPServiceUnavailable(text="the server is stopping")
        if self._in_flight >= self._limits.requests:
            raise web.HTTPTooManyRequests(text=f"the server has {self._limits.requests} calls in flight; try again")
        self._in_flight += 1
        try:
            try:
                async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                    body = await request.read()
            except TimeoutError:
                raise web.HTTPRequestTimeout(text=f"the body did not arrive within {_SECONDS_FOR_A_BODY} s") from None
            except web.RequestPayloadError:
                raise BadMessage("the body is not encoded as its headers say") from None
            yield protocol.decode(body, request.headers.get(protocol.HEADER_LENGTH), "inputs")
        finally:
            self._in_flight -= 1

    def _on_the_worker(self, function: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
        self._permission.require()
        return asyncio.get_running_loop().run_in_executor(self._worker, function, *args)


def _response_to(request: Message, result: Message, model: str) -> tuple[bytes, dict[str, str]]:
    asked = request.fields.get("outputs") or [{"name": name} for name in result.tensors]
    if not (
        isinstance(asked, list)
        and all(isinstance(one, dict) and str(one.get("name")) in result.tensors for one in asked)
    ):
        raise BadMessage(f"outputs must be a list of objects, each with one of the names {', '.join(result.tensors)}")
    by_default = request.parameters.get("binary_data_output", False)
    as_text = {str(one["name"]) for one in asked if not protocol.parameters_of(one).get("binary_data", by_default)}
    fields = {"model_name": model, "model_version": "1", **result.fields}
    fields |= {"id": request.fields["id"]} if isinstance(request.fields.get("id"), str) else {}
    tensors = {str(one["name"]): result.tensors[str(one["name"])] for one in asked}
    return protocol.encode(Message(fields, tensors), "outputs", as_text)


def _event(fields: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


def _refusal(error: Exception) -> tuple[int, dict[str, str]]:
    """Only our own messages go out. One of torch's could quote a value that was computed from the weights."""
    kind, text = type(error).__name__, str(error)
    if isinstance(error, web.HTTPException):
        status, kind, text = error.status, "ServerError", error.text or error.reason
    elif isinstance(error, ExpiredError):
        status = 403
    elif isinstance(error, InputMismatchError | BadMessage):
        status = 400
    elif isinstance(error, NoDeviceError):
        status, text = 503, "no device is left that can run the model"
    elif is_out_of_memory(error):
        status, kind, text = 413, "ServerError", "the call needs more memory than the server has"
    elif isinstance(error, IndexError | RuntimeError | ValueError | ArithmeticError):
        status, text = 400, f"the model refuses the values of its inputs, with {kind}"
    else:
        logger.error("a request has failed with %s", kind)
        status, kind, text = 500, "ServerError", "the server has failed"
    return status, {"error": text[:_LONGEST_ERROR], "kind": kind}


def _listener(address: Address) -> socket.socket:
    if not address.path:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family)
    listener = socket.socket(socket.AF_UNIX)
    if os.path.lexists(address.path):
        with socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(os.lstat(address.path).st_mode) or not probe.connect_ex(address.path):
                raise ModcacheError(f"{address.path} is a file, or another server listens there")
        os.unlink(address.path)
    # Callers are other users, as at a local port. The folder's permissions can narrow that.
    mask = os.umask(0o111)
    try:
        listener.bind(address.path)
    finally:
        os.umask(mask)
    return listener
