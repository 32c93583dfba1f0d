"""Finds CUDA's headers, which AOTInductor's code includes. It needs nothing else of a toolkit."""

import importlib.util
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

_NEEDED = ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h", "nv/target")
MISSING = "the faster back end inductor needs CUDA's headers: install the extra [cuda], or set CUDA_HOME to a toolkit"


def include_folders() -> list[Path] | None:
    """Those of the first source that is complete, and has the major version that torch was built with."""
    for source in _sources():
        folders = [one for folder in source for one in (folder, folder / "cccl") if one.is_dir()]
        is_complete = all(any((folder / header).exists() for folder in folders) for header in _NEEDED)
        if is_complete and _major_version(folders) == _torchs_major_version():
            return folders
    return None


def _sources() -> Iterator[list[Path]]:
    """NVIDIA's pip packages come first, since torch's own libraries are among them."""
    package = importlib.util.find_spec("nvidia")
    roots = list(map(Path, package.submodule_search_locations or ())) if package else []
    for names in ([f"cu{_torchs_major_version()}"], ["cuda_runtime", "cuda_nvcc", "cuda_cccl"]):  # the second until 12
        yield [root / name / "include" for root in roots for name in names]
    compiler = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), compiler and Path(compiler).resolve().parents[1]]
    for home in filter(None, [*homes, "/usr/local/cuda"]):
        yield [Path(home, "include"), *Path(home).glob("targets/*/include")]


def _torchs_major_version() -> str:
    return (torch.version.cuda or "").partition(".")[0]


def _major_version(folders: list[Path]) -> str | None:
    header = next(folder / "cuda.h" for folder in folders if (folder / "cuda.h").exists())
    found = re.search(rb"#define CUDA_VERSION (\d+)", header.read_bytes())
    return str(int(found[1]) // 1000) if found else None
