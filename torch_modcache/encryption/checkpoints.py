"""Reads the checkpoints that users have."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch_modcache.encryption.header import MAGIC
from torch_modcache.errors import ModcacheError

INDEX = ".index.json"
_DEEPEST_ENTRY = 32
_TOP_LEVEL = "the top level"


class _Unread:
    """Stands for a harmless object beside the weights, so that none of its class's code has to run."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: Any) -> None:
        self.parts = state


_NUMPY = ("multiarray.scalar", "multiarray._reconstruct")
_UNREAD = [
    *("argparse.Namespace", "types.SimpleNamespace", "pathlib.PosixPath", "pathlib.WindowsPath"),
    *("datetime.datetime", "datetime.date", "datetime.timedelta", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.{name}" for core in ("core", "_core") for name in _NUMPY),
]
_AS_DICTS = [f"{library}.utilities.data.AttributeDict" for library in ("lightning.fabric", "lightning_fabric")]
_STAND_INS: Any = [*((_Unread, name) for name in _UNREAD), *((dict, name) for name in _AS_DICTS)]


def read_checkpoint(given: Path | bytes, entry: str | None = None) -> tuple[dict[str, Any], str | None]:
    """The state_dict, and where in the checkpoint it was nested, if it was."""
    if isinstance(given, Path) and given.name.endswith(INDEX):
        return _read_shards(given), None
    content, origin = _read_file(given), _name_of(given)
    if entry is None and isinstance(content, Mapping) and content and all(map(torch.is_tensor, content.values())):
        return dict(content), None
    nested = dict(_groups_of_tensors(content, "", set(), _DEEPEST_ENTRY))
    # Scores and counters are no weights.
    weights = [name for name, group in nested.items() if any(map(_has_dimensions, group.values()))] or list(nested)
    if entry is None and len(weights) == 1:
        (entry,) = weights
    if entry in nested:  # saving names an entry that is not a tensor
        return dict(nested[entry]), None if entry == _TOP_LEVEL else entry
    if nested:
        raise ModcacheError(f"{origin} holds the state_dicts {', '.join(weights)}; choose one with --entry")
    raise ModcacheError(f"{origin} holds no state_dict{f' named {entry}' if entry else ''}")


def shards_of(index: Path) -> dict[str, Path]:
    """By the name of the tensor."""
    try:
        # `with_name` refuses a name outside the folder.
        return {name: index.with_name(shard) for name, shard in json.loads(index.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ModcacheError(f"{index} is not an index of shards in its own folder") from None


def _name_of(given: Path | bytes) -> str:
    return str(given) if isinstance(given, Path) else "the input"


def _read_file(given: Path | bytes) -> Any:
    with given.open("rb") if isinstance(given, Path) else io.BytesIO(given) as file:
        start, origin = file.read(32), _name_of(given)
    if start.startswith(MAGIC):
        raise ModcacheError(f"{origin} is encrypted already; `rekey` changes its keys")
    if start.startswith(b"version https://git-lfs"):
        raise ModcacheError(f"{origin} is a Git LFS pointer; run `git lfs pull`")
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(given) if isinstance(given, Path) else safetensors.torch.load(given)
        can_map = isinstance(given, Path) and start.startswith(b"PK") and given.suffix != ".safetensors"
        # weights_only builds tensors and plain containers, and runs none of the file's code.
        with torch.serialization.safe_globals(_STAND_INS):
            source = given if isinstance(given, Path) else io.BytesIO(given)
            return torch.load(source, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:
        if any(sign in str(error) for sign in ("Unsupported global", "TorchScript", "is blocked")):
            advice = "holds Python objects, which are not safe to load; save model.state_dict() alone"
        elif "not in the zipfile format" in str(error) and start.startswith(b"\x80"):  # as a pickle does
            advice = "has torch's old format, which this torch cannot read safely; encrypt it with torch 2.13"
        else:
            advice = "is not a whole safetensors or PyTorch checkpoint"
        raise ModcacheError(f"{origin} {advice}") from None


def _read_shards(index: Path) -> dict[str, Any]:
    shard_of = shards_of(index)
    contents = {path: _read_file(path) for path in set(shard_of.values())}
    for name, shard in shard_of.items():
        if not isinstance(contents[shard], Mapping) or name not in contents[shard]:
            raise ModcacheError(f"{index.name} lists {name} in {shard.name}, which does not have it")
    return {name: contents[shard][name] for name, shard in shard_of.items()}


def _has_dimensions(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _groups_of_tensors(value: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every container that holds a tensor, apart from an optimizer's and the random state."""
    if isinstance(value, _Unread):
        value = getattr(value, "parts", None)
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen or not depth:
        return
    items = value if isinstance(value, Mapping) else dict(enumerate(value))
    if "param_groups" in items:
        return
    wanted = {name: item for name, item in items.items() if not _is_random_state(name)}
    if any(map(torch.is_tensor, wanted.values())):
        yield path or _TOP_LEVEL, items
    for name, item in wanted.items():
        yield from _groups_of_tensors(item, f"{path}.{name}".removeprefix("."), seen | {id(value)}, depth - 1)


def _is_random_state(name: Any) -> bool:
    """Trainers share no name for it, so whole words decide: `cuda_rng_state` is one, and `kernel_rngate` is not."""
    return bool(re.search(r"(?<![a-z])(rngs?|rngstates?|random_states?)(?![a-z])", str(name).lower()))
