"""The HTTP side of `connect`."""

import contextlib
import http.client
import io
import json
import os
import select
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any

from torch_modcache.errors import ExpiredError, InputMismatchError, NoDeviceError, ServerError
from torch_modcache.serving.addresses import Address

_ERRORS: dict[str, type[Exception]] = {
    **{kind.__name__: kind for kind in (InputMismatchError, ExpiredError, NoDeviceError, IndexError, RuntimeError)},
    **dict.fromkeys(("BadMessage", "ValueError"), InputMismatchError),
}


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.renew()

    def renew(self) -> None:
        self._start = time.monotonic()

    def seconds_left(self) -> float | None:
        left = None if self.seconds is None else self._start + self.seconds - time.monotonic()
        if left is not None and left <= 0:
            raise TimeoutError
        return left


class _TimedReader(io.RawIOBase):
    """A socket's own timeout starts afresh with every byte."""

    def __init__(self, connected: socket.socket, deadline: Deadline) -> None:
        self._socket, self._file, self._deadline = connected, connected.makefile("rb", 0), deadline

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._socket.settimeout(self._deadline.seconds_left())
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class Connections:
    """Keeps them open between calls."""

    def __init__(self, address: Address, token: str | None, timeout: float | None) -> None:
        self.address, self._timeout = address, timeout
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._idle: list[tuple[int, http.client.HTTPConnection]] = []  # with the process that opened each

    def deadline(self) -> Deadline:
        return Deadline(self._timeout)

    @contextlib.contextmanager
    def response(
        self, path: str, deadline: Deadline, body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> Iterator[http.client.HTTPResponse]:
        """A call is never sent twice, since a model may have state. Leaving early ends it in the server."""
        connection, is_reusable = self._take(), False
        try:
            _keep_to(deadline, connection)
            with contextlib.suppress(BrokenPipeError):  # a server that refuses early has still said why
                connection.request("GET" if body is None else "POST", path, body, {**self._headers, **headers})
            response = connection.getresponse()
            if response.status == http.client.OK:
                yield response
                is_reusable = response.isclosed()
                return
            refusal = response.read()
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, ServerError):
                raise
            cause = f"the timeout of {deadline.seconds} s has passed" if isinstance(error, TimeoutError) else error
            raise ServerError(f"the server at {self.address} does not answer: {cause}") from None
        finally:
            self._idle.append((os.getpid(), connection)) if is_reusable else connection.close()
        is_ours = response.getheader("Content-Type", "").startswith("application/json")
        raise _error_of(json.loads(refusal) if is_ours else {"error": f"{response.status} {response.reason}"})

    def json(self, path: str, deadline: Deadline, fields: Any = None) -> Any:
        with self.response(path, deadline, *(() if fields is None else json_body(fields))) as response:
            return json.load(response)

    def events(self, path: str, deadline: Deadline, body: bytes, headers: Mapping[str, str]) -> Iterator[Any]:
        event: dict[str, Any] = {}
        with self.response(path, deadline, body, headers) as response:
            for line in filter(bytes.strip, response):
                if "error" not in (event := json.loads(line.removeprefix(b"data:"))):
                    yield event
        if "done" not in event:
            raise _error_of({"error": "the server ended before the generation did", **event})

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    def _take(self) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while True:
                process, connection = self._idle.pop()
                if process == os.getpid() and connection.sock and not _has_ended(connection.sock):
                    return connection
                connection.close()
        if self.address.path:
            return _UnixConnection(self.address.path)
        kind = http.client.HTTPSConnection if self.address.has_tls else http.client.HTTPConnection
        return kind(self.address.host, self.address.port)


def json_body(fields: Any) -> tuple[bytes, dict[str, str]]:
    try:
        return json.dumps(fields).encode(), {"Content-Type": "application/json"}
    except TypeError as error:
        raise InputMismatchError(f"the served model takes only plain values: {error}") from None


def _keep_to(deadline: Deadline, connection: Any) -> None:
    def response_of(connected: socket.socket, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
        reader: Any = _TimedReader(connected, deadline)
        return http.client.HTTPResponse(reader, *args, **kwargs)

    connection.timeout, connection.response_class = deadline.seconds_left(), response_of
    if connection.sock:
        connection.sock.settimeout(connection.timeout)


def _has_ended(idle: socket.socket) -> bool:
    (waiting := select.poll()).register(idle, select.POLLIN)
    return bool(waiting.poll(0))


def _error_of(refusal: dict[str, Any]) -> Exception:
    error, kind = refusal.get("error"), refusal.get("kind", "")
    if isinstance(error, dict):  # as OpenAI's routes have it
        kind, error = error["code"], error["message"]
    return _ERRORS.get(kind, ServerError)(error)
