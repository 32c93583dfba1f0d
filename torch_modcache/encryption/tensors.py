"""Tensors as a safetensors file that is never assembled: written straight from their memory, and read as views."""

import bisect
import json
import math
import struct
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from torch_modcache.encryption import fields
from torch_modcache.encryption.container import Member
from torch_modcache.encryption.header import to_json
from torch_modcache.errors import DamagedFileError
from torch_modcache.storages import declare_sole_user
from torch_modcache.tensor_bytes import bytes_of

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PAIRS = "F4"  # safetensors counts its values, and torch the pairs that they are packed in
_METADATA, _OURS = "__metadata__", "modcache"
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
MOST_INDEX_BYTES = 100_000_000
_MOST_DIMENSIONS = 64
_LARGEST_ROW_BYTES = 2**20
# Among the extras of a folder, these go before a file's name: for all its bytes, and for those before its tensors.
FILE, HEAD = "file:", "head:"


class Tensors(NamedTuple):
    state: dict[str, torch.Tensor]
    extras: dict[str, torch.Tensor]  # buffers outside the state_dict, which a model on the meta device lacks


def as_member(tensors: Mapping[str, Any], extras: Collection[str] = ()) -> Member:
    first_names: dict[Any, str] = {}
    stored, aliases = {}, {}
    for name, tensor in tensors.items():
        if fault := obstacle(name, tensor):
            raise ValueError(f"the entry {name!r} cannot be saved: it {fault}")
        identity = (tensor.device, tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride())
        if (first := first_names.setdefault((*identity, tensor.is_conj(), tensor.is_neg()), name)) == name:
            stored[name] = tensor.detach()
        else:
            aliases[name] = first

    # The format allows no gaps, so the order is what keeps tensors aligned.
    order = sorted(stored, key=lambda name: (stored[name].nbytes % _ALIGNMENT != 0, -stored[name].element_size()))
    ours = {"order": list(tensors), "aliases": aliases, "extras": list(extras)}
    index: dict[str, Any] = {_METADATA: {"format": "pt", _OURS: json.dumps(ours)}}
    end = 0
    for name in order:
        tensor, dtype = stored[name], _NAMES[stored[name].dtype]
        shape = [*tensor.shape[:-1], 2 * tensor.shape[-1]] if dtype == _PAIRS else list(tensor.shape)
        index[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = to_json(index)
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    if len(text) > MOST_INDEX_BYTES:
        raise ValueError(f"the names and shapes take more than {MOST_INDEX_BYTES} bytes")

    head = torch.frombuffer(bytearray(_LENGTH.pack(len(text)) + text), dtype=torch.uint8)
    pieces = [head, *(stored[name] for name in order if stored[name].nbytes)]
    starts = [0, *(len(head) + index[name]["data_offsets"][0] for name in order if stored[name].nbytes)]

    def gather(offset: int, length: int, scratch: memoryview) -> memoryview:
        position, filled = bisect.bisect_right(starts, offset) - 1, 0
        while filled < length:
            start = offset + filled - starts[position]
            data = _byte_range(pieces[position], start, min(start + length - filled, pieces[position].nbytes))
            if len(data) == length:
                return data
            scratch[filled : filled + len(data)] = data
            position, filled = position + 1, filled + len(data)
        return scratch[:length]

    return Member(len(head) + end, gather)


def obstacle(name: Any, value: Any) -> str | None:
    """Why an entry cannot be stored, or None."""
    if not isinstance(name, str) or name == _METADATA:
        return "does not have a name that can be stored"
    if not isinstance(value, torch.Tensor):
        return f"is a {type(value).__name__}, not a tensor"
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(value):
        return f"is a {type(value).__name__}, which does not hold its values as a plain tensor does"
    if value.is_meta:
        return "is on the meta device, so it has no values"
    if value.layout is not torch.strided or value.is_nested:
        return "is a sparse or nested tensor"
    if value.dtype not in _NAMES or (_NAMES[value.dtype] == _PAIRS and not value.ndim):
        return f"has the dtype {value.dtype}, which safetensors lacks"
    return None


def _byte_range(tensor: torch.Tensor, start: int, stop: int) -> memoryview:
    size = tensor.element_size()
    elements = _elements(tensor, start // size, -(-stop // size))
    return bytes_of(elements)[start % size :][: stop - start]


def _elements(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A range of the flattened tensor. Of a strided one, little more than that range is ever copied."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    row = tensor.numel() // len(tensor)
    first, last = start // row, -(-stop // row)
    if row * tensor.element_size() > _LARGEST_ROW_BYTES:
        ranges = ((n, max(start - n * row, 0), min(stop - n * row, row)) for n in range(first, last))
        return torch.cat([_elements(tensor[n], begin, end) for n, begin, end in ranges])
    return tensor[first:last].reshape(-1)[start - first * row : stop - first * row]


def views_of(buffer: memoryview) -> Tensors:
    if len(buffer) < _LENGTH.size:
        raise DamagedFileError("the file's weights have no index")
    most = min(MOST_INDEX_BYTES, len(buffer) - _LENGTH.size)
    length = fields.as_integer(_LENGTH.unpack_from(buffer)[0], "index length", 2, most)
    index = fields.parse_object(buffer[_LENGTH.size :][:length], "index of weights")
    metadata = fields.as_object(index.pop(_METADATA, {}), "metadata")
    data = buffer[_LENGTH.size + length :]
    with torch.inference_mode(False):  # weights must be able to count their changes
        tensors = {name: _view(data, fields.as_object(entry, "index entry")) for name, entry in index.items()}
    spans = sorted(tuple(entry["data_offsets"]) for entry in index.values())
    if [start for start, _ in spans] + [len(data)] != [0] + [stop for _, stop in spans]:
        raise DamagedFileError("the file's weights overlap or leave gaps")

    ours = fields.parse_object(str(metadata.get(_OURS, "{}")).encode(errors="replace"), "metadata")
    try:
        tensors |= {alias: tensors[name] for alias, name in ours.get("aliases", {}).items()}
        state = {name: tensors[name] for name in [*ours.get("order", ()), *tensors]}
        return Tensors(state, {name: state.pop(name) for name in ours.get("extras", ())})
    except (KeyError, TypeError, AttributeError):
        raise DamagedFileError("the file's list of weights is malformed") from None


def _view(data: memoryview, entry: dict[str, Any]) -> torch.Tensor:
    name = entry.get("dtype")
    if not isinstance(name, str) or name not in DTYPES:
        raise DamagedFileError("the file has a weight of an unknown dtype")
    sizes = fields.as_list(entry.get("shape"), "shape", name == _PAIRS, _MOST_DIMENSIONS)
    shape = [fields.as_integer(size, "size", 0, 2**48) for size in sizes]
    offsets = fields.as_list(entry.get("data_offsets"), "offsets", 2, 2)
    start, stop = (fields.as_integer(offset, "offset", 0, len(data)) for offset in offsets)
    if name == _PAIRS:
        shape[-1] //= 2
    if math.prod(shape) * DTYPES[name].itemsize != stop - start or math.prod(filter(None, shape)) > 2**60:
        raise DamagedFileError("the file has a weight whose shape does not fit its bytes")
    if start == stop:
        return torch.empty(shape, dtype=DTYPES[name], device="cpu")
    # A storage for each, so that saving or sharing one tensor does not take the others along.
    return declare_sole_user(torch.frombuffer(data[start:stop], dtype=DTYPES[name]).view(shape).detach())
