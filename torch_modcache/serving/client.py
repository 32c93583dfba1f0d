"""Calls a model that `torch-modcache serve` holds."""

import base64
import contextlib
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote

import numpy
import torch

from torch_modcache.errors import InputMismatchError, ServerError
from torch_modcache.generation.generator import collected, head_of_result, prompt_among
from torch_modcache.guards.structure import attributes_of
from torch_modcache.packing.trees import Build, builder_of, by_name, decode_signature, literal, path_to
from torch_modcache.serving import protocol
from torch_modcache.serving.addresses import DEFAULT, Address, token_from
from torch_modcache.serving.connections import Connections, Deadline, json_body
from torch_modcache.serving.protocol import Message
from torch_modcache.text.embedding import listed_texts

T = TypeVar("T")
_ABILITIES = {"generate": "generates", "stream": "generates", "chat": "chats", "encode": "encodes"}
_TEXTS_IN_A_REQUEST = 256


def connect(address: str = DEFAULT, *, token: str | None = None, timeout: float | None = None) -> "ServedModel":
    """Returns a callable like the one from `load`. Any number of threads may call it.

    Args:
        address: "unix:PATH" or "HOST:PORT". Behind a proxy with TLS, "https://HOST".
        token: None: $TORCH_MODCACHE_TOKEN, if that is set.
        timeout: Seconds to wait for the whole of each answer, or for each piece of a stream. None: for ever.
    """
    return ServedModel(Connections(Address.parse(address), token.strip() if token else token_from(None), timeout))


class ServedModel:
    """Call it as the model was called. Its results are on the CPU."""

    def __init__(self, connections: Connections) -> None:
        self._connections, deadline = connections, connections.deadline()
        if not (names := connections.json("/v2", deadline).get("models")):
            raise ServerError(f"what listens at {connections.address} is not torch-modcache")
        self._path = f"/v2/models/{quote(names[0], safe='')}"
        self._about = json.loads(connections.json(self._path, deadline)["parameters"]["modcache"])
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
        path, deadline = f"{self._path}/infer", self._connections.deadline()
        with self._connections.response(path, deadline, *_request(tensors, values)) as response:
            body, header_length = response.read(), response.getheader(protocol.HEADER_LENGTH)
        result = protocol.decode(body, header_length, "outputs")
        return _builder(result.parameters[protocol.RESULT])(list(result.tensors.values()), {})

    def __getattr__(self, name: str) -> Any:
        """`generate`, `stream`, `chat` and `encode` exist only if the model has them."""
        if name not in _ABILITIES or not self._about.get(_ABILITIES[name]):
            raise AttributeError(f"this served model has no {name}")
        return getattr(self, f"_{name}")

    def _generate(self, input_ids: Any = None, *, streamer: Any = None, **named: Any) -> torch.Tensor:
        given, settings = prompt_among(input_ids, named)
        if (start := self._about["start_token"]) is not None and settings.get("decoder_start_token_id") is not None:
            start = int(settings["decoder_start_token_id"])
        head = head_of_result(given.cpu(), start, self._about.get("is_speech", False))
        return collected(self._tokens(given, settings, self._connections.deadline()), head, streamer)

    def _stream(self, input_ids: Any = None, **named: Any) -> Iterator[torch.Tensor]:
        deadline = self._connections.deadline()
        return _each_in_time(self._tokens(*prompt_among(input_ids, named), deadline), deadline)

    def _tokens(self, given: torch.Tensor, settings: dict[str, Any], deadline: Deadline) -> Iterator[torch.Tensor]:
        mask = settings.pop("attention_mask", None)
        tensors = {"input_ids": given, **({} if mask is None else {"attention_mask": mask})}
        values = {name: _plain(name, value) for name, value in settings.items()}
        body = _request(tensors, self._seeded(values, self._about.get("is_speech", False)))
        for event in self._connections.events(f"{self._path}/generate_stream", deadline, *body):
            if "tokens" in event:
                yield torch.tensor(event["tokens"], device="cpu")

    def _chat(self, messages: Any, *, stream: bool = False, **settings: Any) -> Any:
        fields, deadline = (
            {"messages": messages, "parameters": self._seeded(settings, True)},
            self._connections.deadline(),
        )
        if not stream:
            return self._connections.json(f"{self._path}/generate", deadline, fields)["text_output"]
        events = self._connections.events(f"{self._path}/generate_stream", deadline, *json_body(fields))
        return _each_in_time((event["text_output"] for event in events if event["text_output"]), deadline)

    def _seeded(self, settings: dict[str, Any], temperature_samples: bool) -> dict[str, Any]:
        """So that torch.manual_seed has its effect."""
        samples = settings.get("do_sample", self._about["samples"])
        if (samples or (temperature_samples and settings.get("temperature"))) and settings.get("seed") is None:
            return {**settings, "seed": int(torch.randint(2**62, (), device="cpu"))}
        return settings

    def _encode(self, texts: str | Iterable[str], *, prompt_name: str | None = None) -> torch.Tensor:
        listed, deadline, vectors = listed_texts(texts), self._connections.deadline(), []
        for start in range(0, len(listed), _TEXTS_IN_A_REQUEST):
            some = listed[start : start + _TEXTS_IN_A_REQUEST]
            fields = {"input": some, "encoding_format": "base64", "prompt_name": prompt_name}
            data = self._connections.json("/v1/embeddings", deadline, fields)["data"]
            vectors += [numpy.frombuffer(base64.b64decode(one["embedding"]), numpy.float32) for one in data]
        stacked = torch.from_numpy(numpy.stack(vectors)) if vectors else torch.empty(0, 0, device="cpu")
        return stacked[0] if isinstance(texts, str) else stacked


def _each_in_time(items: Iterator[T], deadline: Deadline) -> Iterator[T]:
    """The time that the caller takes over one is not counted."""
    deadline.renew()
    for item in items:
        yield item
        deadline.renew()


def _request(tensors: dict[str, torch.Tensor], values: dict[str, Any]) -> tuple[bytes, dict[str, str]]:
    parameters = {"binary_data_output": True, protocol.CALL: json.dumps(values)}
    parts, headers = protocol.encode_request(Message({"parameters": parameters}, tensors))
    return b"".join(parts), headers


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
