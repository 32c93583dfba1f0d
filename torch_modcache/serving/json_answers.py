"""Writes an answer in which tensors may be JSON, in parts, so that other threads can run in between."""

import json
import math
from collections.abc import Collection, Iterator

import numpy
import orjson
import torch

from torch_modcache.serving import protocol
from torch_modcache.serving.protocol import BadMessage, Message

BYTES_FOR_A_NUMBER = 20  # as the limit on answers counts it
_NUMBERS_IN_A_PART = 1 << 16


def encode_answer(message: Message, as_json: Collection[str]) -> protocol.Body:
    head = [json.dumps(message.fields).removesuffix("}").encode(), b', "outputs": [']
    blobs: list[memoryview] = []
    for position, (name, tensor) in enumerate(message.tensors.items()):
        item = protocol.item_for(name, tensor, None if name in as_json else blobs)
        head.append(b", " * bool(position) + json.dumps(item).encode())
        if name in as_json:
            if tensor.is_complex():
                raise BadMessage(f"{name} is complex, so ask for it as binary data")
            head[-1:] = [head[-1].removesuffix(b"}"), b', "data": [', *_numbers_of(tensor), b"]}"]
    return protocol.body_of([*head, b"]}"], blobs)


def _numbers_of(tensor: torch.Tensor) -> Iterator[bytes]:
    flat = tensor.detach().resolve_neg().reshape(-1)
    for start in range(0, len(flat), _NUMBERS_IN_A_PART):
        part = flat[start : start + _NUMBERS_IN_A_PART]
        is_narrow = part.is_floating_point() and part.itemsize < 4
        yield b"," * bool(start) + list_of((part.float() if is_narrow else part).numpy(force=True))[1:-1]


def list_of(numbers: numpy.ndarray) -> bytes:
    """JSON has no number that is not finite. Such a one becomes a string, which numpy and JavaScript read back."""
    text = orjson.dumps(numpy.ascontiguousarray(numbers), option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" not in text:
        return text
    return orjson.dumps([number if math.isfinite(number) else json.dumps(number) for number in numbers.tolist()])
