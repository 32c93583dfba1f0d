"""Takes in a model's whole folder. Its main weights become the state_dict, and every other file an extra."""

import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_modcache.encryption.checkpoints import INDEX, read_checkpoint, shards_of
from torch_modcache.encryption.header import MAGIC
from torch_modcache.encryption.keys import looks_like_a_key
from torch_modcache.encryption.tensors import FILE, HEAD
from torch_modcache.errors import ModcacheError

# In order of preference.
MAIN_WEIGHTS = [
    f"{name}{index}"
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "adapter_model.safetensors",
        "adapter_model.bin",
    )
    for index in (INDEX, "")
]
_NOT_THE_MODELS = (".git", ".cache", "__pycache__")
_START_BYTES = 4096


class FolderContents(NamedTuple):
    state: dict[str, Any]
    entry: str | None
    extras: dict[str, torch.Tensor]
    left_out: list[str]


def read_folder(folder: Path, entry: str | None) -> FolderContents:
    files = _files_in(folder)
    if not any(Path(name).name in MAIN_WEIGHTS or name.endswith(".safetensors") for name in files):
        raise ModcacheError(f"{folder} holds none of {', '.join(MAIN_WEIGHTS[:4])}; name the file itself")
    main = next((folder / name for name in MAIN_WEIGHTS if name in files), None)
    state, entry = read_checkpoint(main, entry) if main else ({}, None)
    shards = {*shards_of(main).values()} if main and main.name.endswith(INDEX) else {main}
    extras, left_out = {}, []
    for name, path in files.items():
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
            if path in shards:
                # With its head, a safetensors file can be put together again.
                file.seek(0)
                head = file.read(8 + int.from_bytes(start[:8], "little")) if start[8:9] == b"{" else b""
                extras[HEAD + name] = _as_tensor(bytearray(head))
            elif start.startswith(MAGIC) or _is_a_key(start) or path.name == ".env":
                left_out.append(name)  # such as the last output, and the vendor's signing key
            elif start.startswith(b"version https://git-lfs") and path.suffix in (".safetensors", ".json", ".model"):
                raise ModcacheError(f"{path} is a Git LFS pointer; run `git lfs pull`")
            else:
                extras[FILE + name] = _as_tensor(start and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return FolderContents(state, entry, extras, left_out)


def _files_in(folder: Path) -> dict[str, Path]:
    """Links are followed, since the hub's cache is made of them."""
    files = {}
    for root, folders, names in os.walk(folder, followlinks=True):
        above = [Path(root).resolve(), *Path(root).resolve().parents]
        folders[:] = sorted(
            one for one in folders if one not in _NOT_THE_MODELS and Path(root, one).resolve() not in above
        )
        for path in (Path(root, name) for name in sorted(names)):
            if not path.exists():
                raise ModcacheError(f"{path} is a link to nothing")
            if path.is_file():
                files[path.relative_to(folder).as_posix()] = path
    return files


def _is_a_key(start: bytes) -> bool:
    return looks_like_a_key(start.replace(b"\0", b"").decode("latin-1"))


def _as_tensor(data: Any) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8, device="cpu")
