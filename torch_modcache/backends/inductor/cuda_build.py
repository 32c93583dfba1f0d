"""Runs the C++ compiler on what AOTInductor has generated for an NVIDIA GPU."""

import contextlib
import pkgutil
import platform
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_modcache import internals
from torch_modcache.backends.inductor import cuda_headers
from torch_modcache.backends.inductor.toolchain import DATA_POINTERS, Command, run
from torch_modcache.errors import CompileError
from torch_modcache.process.patches import attribute_replaced

# cuda_host.h defines these three afresh.
_RENAMED = """\
#define AOTInductorModelContainerCreateWithDevice torchs_create
#define AOTInductorModelContainerDelete torchs_delete
#define AOTInductorModelContainerRun torchs_run
"""
_RUN = "void AOTInductorModel::run_impl("
_DEVICE_TYPE = "cached_torch_device_type_cuda"
# The host's part only launches kernels, so it is built to run on any processor. No vector has this width.
WITHOUT_VECTORS = {"cpp.simdlen": 1}


def plainest_architecture() -> str:
    return "armv8-a" if platform.machine() == "aarch64" else "x86-64"


def is_for(device: str) -> bool:
    """AMD's GPUs go by the same name, and keep Inductor's own build."""
    return device.startswith("cuda") and not torch.version.hip


@contextlib.contextmanager
def prepared_for_our_build(folder: Path) -> Iterator[None]:
    """Inductor refuses to write its commands without a toolkit. Any folder will do, as `build` adds the headers."""
    from torch.utils import cpp_extension

    with attribute_replaced(cpp_extension, "CUDA_HOME", str(folder)), _kernels_kept(folder):
        yield


@contextlib.contextmanager
def _kernels_kept(folder: Path) -> Iterator[None]:
    """Inductor makes the objects that hold Triton's kernels at once, and removes them before `build` can link them."""
    record = pkgutil.resolve_name(internals.NAMES["run_compile_command"])  # that of `commands_recorded`

    def with_copies(line: str, cwd: str) -> None:
        command = shlex.split(line)
        for position, word in enumerate(command):
            # An object whose own command has been held back is empty.
            if "-c" not in command and word.endswith(".o") and Path(word).is_file() and Path(word).stat().st_size:
                command[position] = shutil.copy(word, str(folder / f"kept.{position}.o"))
        record(shlex.join(command), cwd)

    internals.replace("run_compile_command", with_copies)
    try:
        yield
    finally:
        internals.replace("run_compile_command", record)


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
    body = _without_device_numbers(body) if uses_one_gpu else body
    return "".join(
        [DATA_POINTERS, _RENAMED, before, _RUN, body, "\n", Path(__file__).with_name("cuda_host.h").read_text()]
    )


def _without_device_numbers(body: str) -> str:
    """A number follows the device's type, or its address where the device is optional, as for `hann_window`."""
    addresses = [f"&{name}" for name in re.findall(rf"(\w+) = {_DEVICE_TYPE};", body)]
    return re.sub(rf"({'|'.join([_DEVICE_TYPE, *addresses])}), \d+", r"\1, this->device_idx_", body)


def _finds_the_driver(compiler: str) -> bool:
    try:
        run([compiler, "-shared", "-l:libcuda.so.1", "-o", "/dev/null"])
    except CompileError:
        return False
    return True
