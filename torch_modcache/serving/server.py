"""The HTTP side of `torch-modcache serve`: who is admitted, and how it starts and ends."""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiohttp import web

from torch_modcache.errors import ModcacheError
from torch_modcache.serving import metrics
from torch_modcache.serving.exchange import Exchange
from torch_modcache.serving.kserve_routes import MODEL_PATHS, KServeRoutes
from torch_modcache.serving.listener import Listener
from torch_modcache.serving.openai_routes import OpenAIRoutes
from torch_modcache.serving.refusals import Refusal
from torch_modcache.serving.service import Service
from torch_modcache.serving.text_calls import TextCalls

_SECONDS_TO_FINISH, _SECONDS_FOR_AN_UNWANTED_CALL = 600, 1
_CALLER_HAS_LEFT = 499  # as nginx logs it
Handler = Callable[[Exchange], Awaitable[None]]


class Server:
    def __init__(self, service: Service, token: str | None) -> None:
        self._service, self._token, self._limits = service, token, service.limits
        self._in_flight, self._stopping = 0, asyncio.Event()
        # A cluster's probes have no token.
        readiness = ("/v2/health/ready", *(f"{model}/ready" for model in MODEL_PATHS))
        self._probes: dict[str, Handler] = {"/v2/health/live": self._live, **dict.fromkeys(readiness, self._ready)}
        self._handlers: dict[tuple[str, str], Handler] = {
            **{("GET", path): handler for path, handler in self._probes.items()},
            ("GET", "/metrics"): self._metrics,
            **KServeRoutes(service, texts := TextCalls(service)).handlers(),
            **OpenAIRoutes(service, texts).handlers(),
        }
        service.metrics.add_gauge("requests_in_flight", "Calls that have been admitted.", lambda: self._in_flight)
        service.metrics.add_gauge("ready", "Whether the server may answer calls.", self._is_ready)

    def stop(self) -> None:
        """In the server's event loop."""
        self._stopping.set()

    async def serve(self, listener: Listener, announce: Callable[[], None]) -> bool:
        """Until `stop`, and then until the calls in flight have their answers.

        False: the model is still in a call, for which nobody waits.
        """
        worker = self._service.start()
        quiet = logging.Logger("aiohttp", logging.CRITICAL)  # it would log a traceback for each malformed request
        runner = web.AppRunner(
            self._application(), access_log=None, logger=quiet, handler_cancellation=True, shutdown_timeout=1
        )
        await runner.setup()
        await (site := web.SockSite(runner, listener.socket, backlog=1024)).start()
        announce()
        await self._stopping.wait()
        listener.give_up_the_path()
        await site.stop()
        # A body that is still arriving is in flight too, and aiohttp's own shutdown would stop reading it.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_FINISH):
                while self._in_flight:
                    await asyncio.sleep(0.01)
        await runner.cleanup()
        return worker.stop(_SECONDS_FOR_AN_UNWANTED_CALL)

    def _application(self) -> web.Application:
        """Its router only finds the route, so that a request without one is refused and logged like any other."""
        application = web.Application(middlewares=[self._answer], client_max_size=self._limits.request_bytes)
        unused: Any = self._answer
        application.add_routes(web.route(method, path, unused) for method, path in self._handlers)
        return application

    @web.middleware
    async def _answer(self, request: web.Request, handler: Any) -> web.StreamResponse:
        exchange, status = Exchange(request, self._limits), _CALLER_HAS_LEFT
        try:
            status = await self._status_after_handling(exchange)
        except ConnectionError:
            return web.Response(status=status)
        finally:
            self._service.metrics.note_request(exchange, status)
        assert exchange.response is not None
        return exchange.response

    async def _status_after_handling(self, exchange: Exchange) -> int:
        try:
            handler = self._admitted(exchange.request)
            with self._in_a_slot(exchange.request) if exchange.request.method == "POST" else contextlib.nullcontext():
                await handler(exchange)
            return 200
        except ConnectionError:
            raise
        except Exception as error:
            refusal = Refusal.of(error)
        await exchange.refuse(refusal)
        return refusal.status

    def _admitted(self, request: web.Request) -> Handler:
        match, name = request.match_info, self._service.name
        path = match.route.resource.canonical if match.route.resource else ""
        if self._token and path not in self._probes:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {self._token}".encode()):
                raise web.HTTPUnauthorized(text="this server needs its token, as Authorization: Bearer TOKEN")
        elif "Origin" in request.headers and path not in self._probes:  # any web page can reach a local port
            raise web.HTTPForbidden(text="a web page needs a server with a token")
        if match.http_exception:
            raise match.http_exception
        if (match.get("name", name), match.get("version", "1")) != (name, "1"):
            raise web.HTTPNotFound(text=f"this server has only the model {name}, in version 1")
        return self._handlers["POST" if request.method == "POST" else "GET", path]

    @contextlib.contextmanager
    def _in_a_slot(self, request: web.Request) -> Iterator[None]:
        self._service.require_permission()
        if (request.content_length or 0) > (most := self._limits.request_bytes):
            raise web.HTTPRequestEntityTooLarge(most, request.content_length or 0)
        self._require_running()
        if self._in_flight >= self._limits.requests:
            raise web.HTTPTooManyRequests(text=f"the server has {self._limits.requests} calls in flight; try again")
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    def _require_running(self) -> None:
        if self._stopping.is_set():
            raise web.HTTPServiceUnavailable(text="the server is stopping")

    def _require_ready(self) -> None:
        self._require_running()
        self._service.require_ready()

    def _is_ready(self) -> bool:
        with contextlib.suppress(ModcacheError, web.HTTPException):
            self._require_ready()
            return True
        return False

    async def _live(self, exchange: Exchange) -> None:
        await exchange.send_json({"live": True})

    async def _ready(self, exchange: Exchange) -> None:
        self._require_ready()
        await exchange.send_json({"name": self._service.name, "ready": True})

    async def _metrics(self, exchange: Exchange) -> None:
        await exchange.send([self._service.metrics.text()], {"Content-Type": metrics.CONTENT_TYPE})
