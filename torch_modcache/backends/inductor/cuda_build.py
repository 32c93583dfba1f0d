"""Runs the C++ compiler on what AOTInductor has generated for an NVIDIA GPU."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_modcache.backends.inductor import cuda_headers
from torch_modcache.errors import CompileError
from torch_modcache.kernels.toolchain import Command, run
from torch_modcache.patches import attribute_replaced

# cuda_host.h defines these two afresh.
_RENAMED = """\
#define AOTInductorModelContainerCreateWithDevice torchs_create
#define AOTInductorModelContainerRun torchs_run
"""
_RUN = "void AOTInductorModel::run_impl("
_NUMBERED_DEVICE = re.compile(r"(cached_torch_device_type_cuda, )\d+")


def is_for(device: str) -> bool:
    """AMD's GPUs go by the same name, and keep Inductor's own build."""
    return device.startswith("cuda") and not torch.version.hip


@contextlib.contextmanager
def toolkit_not_needed(folder: Path) -> Iterator[None]:
    """Inductor refuses to write its commands without a toolkit. Any folder will do, as `build` adds the headers."""
    from torch.utils import cpp_extension

    with attribute_replaced(cpp_extension, "CUDA_HOME", str(folder)):
        yield


def build(commands: list[Command], uses_one_gpu: bool) -> None:
    if (folders := cuda_headers.include_folders()) is None:
        raise CompileError(cuda_headers.MISSING)
    sources = [Path(word) for command in commands for word in command if word.endswith(".cpp")]
    wrappers = [source for source in sources if _RUN in source.read_text()]
    if len(wrappers) != 1:
        raise CompileError("the generated code has an unknown form")
    wrappers[0].write_text(with_our_host(wrappers[0].read_text(), uses_one_gpu))
    for compiler, *options in commands:
        # A driver brings libcuda.so.1. The name without a number comes with development packages.
        options = ["-l:libcuda.so.1" if word == "-lcuda" and _finds_the_driver(compiler) else word for word in options]
        run([compiler, *(f"-I{folder}" for folder in folders), *options])


def with_our_host(code: str, uses_one_gpu: bool) -> str:
    """Code for one GPU then names none by its number, so it serves every GPU of its kind."""
    before, _, body = code.partition(_RUN)
    body = _NUMBERED_DEVICE.sub(r"\1this->device_idx_", body) if uses_one_gpu else body
    return "".join([_RENAMED, before, _RUN, body, "\n", Path(__file__).with_name("cuda_host.h").read_text()])


def _finds_the_driver(compiler: str) -> bool:
    try:
        run([compiler, "-shared", "-l:libcuda.so.1", "-o", "/dev/null"])
    except CompileError:
        return False
    return True
