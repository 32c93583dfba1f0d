"""Reads the checkpoints that users have."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch_modcache.encryption.header import MAGIC
from torch_modcache.errors import ModcacheError

# In order of preference.
_IN_A_FOLDER = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_DEEPEST_ENTRY = 3


def read_checkpoint(path: Path, entry: str | None = None) -> tuple[dict[str, Any], str | None]:
    """The state_dict, and where in the checkpoint it was nested, if it was."""
    if path.is_dir():
        found = [path / name for name in _IN_A_FOLDER if (path / name).exists()]
        if not found:
            raise ModcacheError(f"{path} holds none of {', '.join(_IN_A_FOLDER)}; name the file itself")
        path = found[0]
    if path.name.endswith(".index.json"):
        return _read_shards(path), None
    content = _read_file(path)
    if entry is None and _is_state_dict(content):
        return dict(content), None
    nested = dict(_nested_state_dicts(content, "", _DEEPEST_ENTRY))
    if entry is None and len(nested) == 1:
        (entry,) = nested
    if entry in nested:
        return dict(nested[entry]), entry
    if nested:
        raise ModcacheError(f"{path} holds the state_dicts {', '.join(nested)}; choose one with --entry")
    if entry is None and isinstance(content, Mapping) and content:
        return dict(content), None  # saving names the entry that is not a tensor
    raise ModcacheError(f"{path} holds no state_dict{f' named {entry}' if entry else ''}")


def without_prefixes(state: Mapping[str, Any]) -> dict[str, Any]:
    """Removes what DistributedDataParallel and torch.compile add to the names."""
    names = [
        ".".join(part for part in name.split(".") if part != "_orig_mod") if isinstance(name, str) else name
        for name in state
    ]
    while names and all(isinstance(name, str) and name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    if len(set(names)) < len(names):
        raise ModcacheError("without their prefixes two entries have the same name; pass --keep-prefixes")
    return dict(zip(names, state.values(), strict=True))


def _read_file(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(MAGIC):
        raise ModcacheError(f"{path} is encrypted already; `rekey` changes its keys")
    if start.startswith(b"version https://git-lfs"):
        raise ModcacheError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        # weights_only builds tensors and plain containers, and runs none of the file's code.
        return torch.load(
            path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK") and path.suffix != ".safetensors"
        )
    except Exception as error:
        if "Unsupported global" in str(error) or "TorchScript" in str(error):
            advice = "holds Python objects, which are not safe to load; save model.state_dict() alone"
        elif "not in the zipfile format" in str(error) and start.startswith(b"\x80"):  # as a pickle does
            advice = "has torch's old format, which this torch cannot read safely; encrypt it with torch 2.13"
        else:
            advice = "is not a whole safetensors or PyTorch checkpoint"
        raise ModcacheError(f"{path} {advice}") from None


def _read_shards(index: Path) -> dict[str, Any]:
    try:
        shard_of = dict(json.loads(index.read_bytes())["weight_map"])
        shards = {name: index.with_name(name) for name in shard_of.values()}  # refuses a name outside the folder
    except (ValueError, KeyError, TypeError):
        raise ModcacheError(f"{index} is not an index of shards in its own folder") from None
    contents = {name: _read_file(path) for name, path in shards.items()}
    for name, shard in shard_of.items():
        if not isinstance(contents[shard], Mapping) or name not in contents[shard]:
            raise ModcacheError(f"{index.name} lists {name} in {shard}, which does not have it")
    return {name: contents[shard][name] for name, shard in shard_of.items()}


def _is_state_dict(value: Any) -> bool:
    is_filled = isinstance(value, Mapping) and bool(value)
    return is_filled and all(isinstance(name, str) and isinstance(item, torch.Tensor) for name, item in value.items())


def _nested_state_dicts(value: Any, prefix: str, depth: int) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if not isinstance(value, Mapping) or not depth or "param_groups" in value:  # the last is an optimizer's
        return
    for name, item in value.items():
        if _is_state_dict(item) and "rng" not in str(name).lower():
            yield f"{prefix}{name}", item
        else:
            yield from _nested_state_dicts(item, f"{prefix}{name}.", depth - 1)
