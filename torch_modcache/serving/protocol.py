"""Messages of the Open Inference Protocol (KServe v2), with its extension for binary tensors."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torch_modcache.tensor_bytes import bytes_of

HEADER_LENGTH = "Inference-Header-Content-Length"
# Parameters between our own client and server. Other clients need neither.
CALL, RESULT = "modcache_call", "modcache_result"
DATATYPES = {
    "BOOL": torch.bool,
    **{f"UINT{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    **{"COMPLEX64": torch.complex64, "COMPLEX128": torch.complex128},  # which the protocol itself lacks
}
NAMES = {dtype: name for name, dtype in DATATYPES.items()}
MOST_TENSORS, _MOST_DIMENSIONS, _LARGEST_SIZE = 1024, 16, 2**31
MOST_VALUES = 1 << 21  # in the JSON of one request
_NOT_FINITE = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}  # as answers spell them


class BadMessage(ValueError):
    pass


class Message(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    @property
    def parameters(self) -> dict[str, Any]:
        return parameters_of(self.fields)


def parameters_of(holder: Mapping[str, Any]) -> dict[str, Any]:
    parameters = holder.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise BadMessage("parameters must be an object")
    return parameters


class Body(NamedTuple):
    parts: list[bytes | memoryview]
    headers: dict[str, str]


def encode_request(message: Message) -> Body:
    blobs: list[memoryview] = []
    listed = [item_for(name, tensor, blobs) for name, tensor in message.tensors.items()]
    return body_of([json.dumps({**message.fields, "inputs": listed}).encode()], blobs)


def item_for(name: str, tensor: torch.Tensor, blobs: list[memoryview] | None) -> dict[str, Any]:
    """Its data goes to the `blobs`, if there are any."""
    if tensor.dtype not in NAMES:
        raise BadMessage(f"{name} has the dtype {tensor.dtype}, which the protocol lacks")
    item: dict[str, Any] = {"name": name, "datatype": NAMES[tensor.dtype], "shape": list(tensor.shape)}
    if blobs is not None:
        blobs.append(bytes_of(tensor))
        item["parameters"] = {"binary_data_size": tensor.nbytes}
    return item


def body_of(head: list[bytes], blobs: list[memoryview]) -> Body:
    binary = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(sum(map(len, head)))}
    return Body([*head, *blobs], binary if blobs else {"Content-Type": "application/json"})


def parse_object(text: bytes) -> dict[str, Any]:
    """Each value takes dozens of bytes as an object of Python's, and no other thread runs while they are made."""
    if len(text) > MOST_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise BadMessage(f"JSON may have {MOST_VALUES} values at most; send large tensors as binary data")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise BadMessage(f"the body must be JSON, or start with as much of it as {HEADER_LENGTH} says") from None
    if not isinstance(fields, dict):
        raise BadMessage("the body must be a JSON object")
    return fields


def decode(body: bytes, header_length: str | None, role: str) -> Message:
    """`role` is "inputs" or "outputs"."""
    if header_length is not None and not (
        header_length.isdecimal() and len(header_length) < 19 and int(header_length) <= len(body)
    ):
        raise BadMessage(f"{HEADER_LENGTH} must be a number of bytes within the body")
    start = len(body) if header_length is None else int(header_length)
    return message_of(parse_object(body[:start]), role, memoryview(body)[start:])


def message_of(fields: dict[str, Any], role: str, binary: memoryview | bytes = b"") -> Message:
    """`binary` is what follows the JSON."""
    start = 0
    listed = fields.pop(role, None)
    if not isinstance(listed, list) or len(listed) > MOST_TENSORS:
        raise BadMessage(f"{role} must be a list of at most {MOST_TENSORS} tensors")
    tensors: dict[str, torch.Tensor] = {}
    for item in listed:
        name = item.get("name") if isinstance(item, dict) else None
        if not isinstance(name, str) or name in tensors or len(name) > 256:
            raise BadMessage("each tensor needs a name of its own")
        dtype, shape = _dtype_and_shape(name, item)
        if (size := parameters_of(item).get("binary_data_size")) is None:
            tensors[name] = _from_text(name, item.get("data"), dtype, shape)
            continue
        needed = math.prod(shape) * dtype.itemsize
        if size != needed or start + needed > len(binary):
            raise BadMessage(f"{name} needs {needed} bytes of binary data")
        tensors[name], start = _from_bytes(memoryview(binary)[start : start + needed], dtype, shape), start + needed
    if start != len(binary):
        raise BadMessage("the body has more binary data than its tensors take")
    return Message(fields, tensors)


def _dtype_and_shape(name: str, item: dict[str, Any]) -> tuple[torch.dtype, list[int]]:
    datatype, shape = item.get("datatype"), item.get("shape")
    if not isinstance(datatype, str) or datatype not in DATATYPES:
        raise BadMessage(f"the datatype of {name} must be one of {', '.join(DATATYPES)}")
    is_list = (
        isinstance(shape, list) and len(shape) <= _MOST_DIMENSIONS and all(type(n) is int and n >= 0 for n in shape)
    )
    if not (is_list and isinstance(shape, list) and math.prod(filter(None, shape)) < _LARGEST_SIZE):
        raise BadMessage(f"the shape of {name} must be at most {_MOST_DIMENSIONS} sizes, with a product under 2^31")
    return DATATYPES[datatype], shape


def _from_bytes(data: memoryview, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if len(data):
        memoryview(tensor.view(-1).view(torch.uint8).numpy())[:] = data  # type: ignore[arg-type]
    return tensor.view(torch.uint8) != 0 if dtype is torch.bool else tensor  # code trusts a bool to be 0 or 1


def _from_text(name: str, data: Any, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    try:
        if isinstance(data, list) and dtype.is_floating_point and str in set(map(type, data)):
            data = [_NOT_FINITE.get(value, value) for value in data]
        tensor = torch.tensor(data, dtype=dtype, device="cpu")
        # Torch would round 1.5 down, and wrap a number that does not fit.
        if isinstance(data, list) and (dtype.is_floating_point or tensor.tolist() == data):
            return tensor.reshape(shape)
    except (TypeError, ValueError, RuntimeError, OverflowError, RecursionError):
        pass
    raise BadMessage(f"the data of {name} must be {math.prod(shape)} values that fit {NAMES[dtype]}")
