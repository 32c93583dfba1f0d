"""Builds each kernel once, as an object file.

The linker copies it into each subgraph's library, so that cached and packed code is one file that stands alone.
"""

import sys
import tempfile
from pathlib import Path

import torch

from torch_modcache.kernels.instructions import Instructions
from torch_modcache.kernels.operators import Source, declaration, sources
from torch_modcache.kernels.toolchain import built_once, cxx_compiler, run

TORCH_FOLDER = Path(torch.__file__).parent
THREADS = ["-fopenmp"] if sys.platform == "linux" else []


def kernel_object(source: Source, instructions: Instructions | None) -> Path:
    """Only the recurrent layers can do without `instructions`."""
    return built_once((source, instructions, cxx_compiler()), lambda: _build(source, instructions))


def _build(source: Source, instructions: Instructions | None) -> Path:
    folder = Path(tempfile.mkdtemp())
    # A definition that disagrees with the table then fails to compile.
    (header := folder / "declarations.h").write_text(_declarations())
    flags = ["-std=c++17", "-O2", "-fPIC", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", *THREADS]
    flags += [*(instructions.flags if instructions else ()), *(f"-D{macro}" for macro in source.macros)]
    headers = ["-I", str(TORCH_FOLDER / "include"), "-include", str(header)]
    compiled = folder / "kernel.obj"  # the lean build replaces every file that ends in .o
    run([cxx_compiler(), *flags, *headers, "-c", str(Path(__file__).with_name(source.file)), "-o", str(compiled)])
    return compiled


def _declarations() -> str:
    # Each library calls the copy that was built for it, even where another library has the same name.
    visibility = "protected" if sys.platform == "linux" else "hidden"
    functions = (f'extern "C" __attribute__((visibility("{visibility}"))) {declaration(one)};' for one in sources())
    return "\n".join(["#include <torch/csrc/inductor/aoti_torch/c/shim.h>", *functions, ""])
