"""The C++ loader's sources and CMake package."""

import os
import subprocess
from pathlib import Path

import torch


def cmake_dir() -> Path:
    return Path(__file__).resolve().parent


def build_project(source: Path, build: Path, *settings: str) -> None:
    """Builds a CMake project that uses the loader, against the libtorch of this Python."""
    packages = [f"-Dmodcache_DIR={cmake_dir()}", f"-DTorch_DIR={torch.utils.cmake_prefix_path}/Torch"]
    configure = ["-S", str(source), "-B", str(build), "-DCMAKE_BUILD_TYPE=Release", "--log-level=ERROR"]
    subprocess.run(["cmake", *configure, *packages, *settings], check=True)
    subprocess.run(["cmake", "--build", str(build), "--parallel", str(os.cpu_count())], check=True)
