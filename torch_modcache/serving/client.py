"""Calls a model that `torch-modcache serve` holds."""

import contextlib
import http.client
import inspect
import json
import os
import select
import socket
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import torch

from torch_modcache.errors import ExpiredError, InputMismatchError, NoDeviceError, ServerError
from torch_modcache.generation.generator import collected, head_of_result, prompt_among
from torch_modcache.guards.structure import attributes_of
from torch_modcache.packing.trees import Build, builder_of, by_name, decode_signature, literal, path_to
from torch_modcache.serving import protocol
from torch_modcache.serving.addresses import DEFAULT, Address, token_from
from torch_modcache.serving.protocol import Message

_ERRORS: dict[str, type[Exception]] = {
    **{kind.__name__: kind for kind in (InputMismatchError, ExpiredError, NoDeviceError, IndexError, RuntimeError)},
    **dict.fromkeys(("BadMessage", "ValueError"), InputMismatchError),
}


def connect(address: str = DEFAULT, *, token: str | None = None, timeout: float | None = None) -> "ServedModel":
    """Returns a callable like the one from `load`. Any number of threads may call it.

    Args:
        address: "unix:PATH" or "HOST:PORT". Behind a proxy with TLS, "https://HOST".
        token: None: $TORCH_MODCACHE_TOKEN, if that is set.
        timeout: Seconds to wait for each answer. None: for ever.
    """
    return ServedModel(_Connections(Address.parse(address), token.strip() if token else token_from(None), timeout))


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float | None) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self._path)
        self.sock.settimeout(self.timeout)


class _Connections:
    """Keeps them open between calls."""

    def __init__(self, address: Address, token: str | None, timeout: float | None) -> None:
        self.address, self._timeout = address, timeout
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._idle: list[tuple[int, http.client.HTTPConnection]] = []  # with the process that opened each

    @contextlib.contextmanager
    def response(self, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> Iterator[Any]:
        """A call is never sent twice, since a model may have state."""
        connection, is_reusable = self._take(), False
        try:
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
            raise ServerError(f"the server at {self.address} does not answer: {error}") from None
        finally:
            self._idle.append((os.getpid(), connection)) if is_reusable else connection.close()
        is_ours = response.getheader("Content-Type", "").startswith("application/json")
        raise _error_of(json.loads(refusal) if is_ours else {"error": f"{response.status} {response.reason}"})

    def json(self, path: str) -> Any:
        with self.response(path) as response:
            return json.load(response)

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
            return _UnixConnection(self.address.path, self._timeout)
        kind = http.client.HTTPSConnection if self.address.has_tls else http.client.HTTPConnection
        return kind(self.address.host, self.address.port, timeout=self._timeout)


def _has_ended(idle: socket.socket) -> bool:
    (waiting := select.poll()).register(idle, select.POLLIN)
    return bool(waiting.poll(0))


def _error_of(refusal: dict[str, Any]) -> Exception:
    return _ERRORS.get(refusal.get("kind", ""), ServerError)(refusal.get("error"))


class ServedModel:
    """Call it as the model was called. Its results are on the CPU."""

    def __init__(self, connections: _Connections) -> None:
        self._connections = connections
        if not (names := connections.json("/v2").get("models")):
            raise ServerError(f"what listens at {connections.address} is not torch-modcache")
        self._path = f"/v2/models/{quote(names[0], safe='')}"
        self._about = json.loads(connections.json(self._path)["parameters"]["modcache"])
        self.__signature__: inspect.Signature = decode_signature(self._about["signature"])

    def __repr__(self) -> str:
        return f"<served {self._about['class']}{self.__signature__} at {self._connections.address}>"

    def __enter__(self) -> "ServedModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes its idle connections. A later call opens a new one."""
        self._connections.close()

    __del__ = close

    def signatures(self) -> list[str]:
        return list(self._about["signatures"])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors, values = _flattened(by_name(self.__signature__, args, kwargs))
        with self._connections.response(f"{self._path}/infer", *_request(tensors, values)) as response:
            body, header_length = response.read(), response.getheader(protocol.HEADER_LENGTH)
        result = protocol.decode(body, header_length, "outputs")
        return _builder(result.parameters[protocol.RESULT])(list(result.tensors.values()), {})

    def __getattr__(self, name: str) -> Any:
        """`generate` and `stream` exist only if the model has them."""
        if name not in ("generate", "stream") or not self._about["generates"]:
            raise AttributeError(f"this served model has no {name}")
        return getattr(self, f"_{name}")

    def _generate(self, input_ids: Any = None, *, streamer: Any = None, **named: Any) -> torch.Tensor:
        given, settings = prompt_among(input_ids, named)
        if (start := self._about["start_token"]) is not None and settings.get("decoder_start_token_id") is not None:
            start = int(settings["decoder_start_token_id"])
        head = head_of_result(given.cpu(), start, self._about.get("is_speech", False))
        return collected(self._stream(given, **settings), head, streamer)

    def _stream(self, input_ids: Any = None, *, attention_mask: Any = None, **named: Any) -> Iterator[torch.Tensor]:
        given, settings = prompt_among(input_ids, named)
        tensors = {"input_ids": given, **({} if attention_mask is None else {"attention_mask": attention_mask})}
        values = {name: _plain(name, value) for name, value in settings.items()}
        samples = (
            values.get("temperature")
            if self._about.get("is_speech")
            else values.get("do_sample", self._about["samples"])
        )
        if samples and values.get("seed") is None:
            values["seed"] = int(torch.randint(2**62, (), device="cpu"))  # so that torch.manual_seed has its effect
        with self._connections.response(f"{self._path}/generate_stream", *_request(tensors, values)) as response:
            event: dict[str, Any] = {}
            for line in filter(bytes.strip, response):
                if "tokens" in (event := json.loads(line.removeprefix(b"data:"))):
                    yield torch.tensor(event["tokens"], device="cpu")
        if "done" not in event:
            raise _error_of({"error": "the server ended before the generation did", **event})


def _request(tensors: dict[str, torch.Tensor], values: dict[str, Any]) -> tuple[bytes, dict[str, str]]:
    parameters = {"binary_data_output": True, protocol.CALL: json.dumps(values)}
    return protocol.encode(Message({"parameters": parameters}, tensors), "inputs")


def _plain(name: str, value: Any) -> Any:
    with contextlib.suppress(ValueError):
        if not isinstance(value, torch.Tensor):
            return literal(value)
    raise InputMismatchError(f"{name}: the served model takes no {type(value).__name__} there")


def _flattened(arguments: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors and the other values, by their paths."""
    tensors, values, paths = {}, dict[str, Any](), dict[int, str]()

    def visit(path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if (first := paths.setdefault(id(value), path)) == path:
                tensors[path] = value
            else:
                values[path] = {"same as": first}
        elif isinstance(value, Mapping | list | tuple) and not value and path in arguments:
            values[path] = {} if isinstance(value, Mapping) else []  # or it would look left out
        elif isinstance(value, Mapping | list | tuple) or hasattr(value, "__dict__"):
            items = (
                value.items()
                if isinstance(value, Mapping)
                else enumerate(value)
                if isinstance(value, list | tuple)
                else attributes_of(value).items()
            )
            for key, item in items:
                visit(path_to(path, key), item)
        else:
            values[path] = _plain(path, value)

    for name, value in arguments.items():
        visit(name, value)
    return tensors, values


@lru_cache(64)
def _builder(tree: str) -> Build:
    return builder_of(json.loads(tree))
