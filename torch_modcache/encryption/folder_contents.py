"""Takes in a model's folder. Its main weights become the state_dict, and every other file that is taken an extra."""

import mmap
import os
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch

from torch_modcache.encryption.checkpoints import INDEX, read_checkpoint, shards_of
from torch_modcache.encryption.header import MAGIC
from torch_modcache.encryption.keys import looks_like_a_key
from torch_modcache.encryption.model_files import is_weights, needed_files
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
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY")


class FolderContents(NamedTuple):
    state: dict[str, Any]
    entry: str | None
    extras: dict[str, torch.Tensor]
    left_out: list[str]  # a folder from which nothing is taken stands for its files
    secrets: list[str]  # left out although a pattern includes them


def read_folder(folder: Path, entry: str | None, include: Sequence[str] = ()) -> FolderContents:
    """Takes what loading the model needs, and the files that match a pattern of `include`."""
    everything = _files_in(folder)
    needed = needed_files(everything)
    wanted = needed.union(*(_matching(pattern, everything, folder) for pattern in include))
    if not any(map(is_weights, wanted)):
        advice = "name the model's own folder or the file itself, or pass --include"
        raise ModcacheError(f"{folder} holds none of {', '.join(MAIN_WEIGHTS[:4])}; {advice}")
    files = {name: path for name, path in everything.items() if name in wanted}
    if broken := next((path for path in files.values() if not path.exists()), None):
        raise ModcacheError(f"{broken} is a link to nothing")
    main = next((folder / name for name in MAIN_WEIGHTS if name in files), None)
    state, entry = read_checkpoint(main, entry) if main else ({}, None)
    shards = {*shards_of(main).values()} if main and main.name.endswith(INDEX) else {main}
    extras, secrets = {}, []
    for name, path in files.items():
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
            if path in shards:
                # With its head, a safetensors file can be put together again.
                file.seek(0)
                head = file.read(8 + int.from_bytes(start[:8], "little")) if start[8:9] == b"{" else b""
                extras[HEAD + name] = _as_tensor(bytearray(head))
            elif start.startswith(MAGIC) or _is_a_key(start):  # such as the last output, and the vendor's signing key
                if name in needed:
                    raise ModcacheError(f"the model needs {path}, but it holds a key or is encrypted already")
                secrets.append(name)
            elif start.startswith(b"version https://git-lfs") and name in needed:
                raise ModcacheError(f"{path} is a Git LFS pointer; run `git lfs pull`")
            else:
                extras[FILE + name] = _as_tensor(start and mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return FolderContents(state, entry, extras, _left_out(everything, wanted), secrets)


def _files_in(folder: Path) -> dict[str, Path]:
    """Links are followed, since the hub's cache is made of them. Those that lead nowhere are listed too."""
    files = {}
    for root, folders, names in os.walk(folder, followlinks=True):
        above = [Path(root).resolve(), *Path(root).resolve().parents]
        folders[:] = sorted(
            one for one in folders if one not in _NOT_THE_MODELS and Path(root, one).resolve() not in above
        )
        for path in (Path(root, name) for name in sorted(names)):
            if path.is_file() or not path.exists():
                files[path.relative_to(folder).as_posix()] = path
    return files


def _matching(pattern: str, names: Collection[str], folder: Path) -> list[str]:
    """A folder that matches brings its files. As in a shell, a wildcard does not match a hidden name."""
    pattern = PurePosixPath(pattern).as_posix()
    hidden = [part for part in pattern.split("/") if part.startswith(".")]

    def matches(name: str) -> bool:
        parts = [part for part in name.split("/") if part.startswith(".")]
        is_visible = all(any(fnmatchcase(part, one) for one in hidden) for part in parts)
        return is_visible and (name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*"))

    if not (found := list(filter(matches, names))):
        raise ModcacheError(f"--include {pattern} matches no file; patterns are relative to {folder}")
    return found


def _left_out(names: Collection[str], taken: Collection[str]) -> list[str]:
    in_use = {parent for name in taken for parent in PurePosixPath(name).parents}
    found = set()
    for name in set(names).difference(taken):
        unused = [parent for parent in PurePosixPath(name).parents if parent not in in_use]
        found.add(f"{unused[-1]}/" if unused else name)
    return sorted(found)


def _is_a_key(start: bytes) -> bool:
    text = start.replace(b"\0", b"")
    return looks_like_a_key(text.decode("latin-1")) or bool(_PRIVATE_KEY.search(text))


def _as_tensor(data: Any) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8, device="cpu")
