"""Builds the kernels as static libraries, one for each source.

The linker copies them into each subgraph's library, so that cached and packed code is one file that stands alone.
"""

import tempfile
from pathlib import Path

from torch_modcache.kernels.operators import declaration, sources
from torch_modcache.kernels.toolchain import Command, built_once, run


def kernel_library(compiler: Command, source: str, panel_width: int) -> Path:
    """`compiler` has the flags that the calling code is compiled with. A process builds one library for each set."""
    command = [*compiler, f"-DPANEL_WIDTH={panel_width}", "-O2", "-ffp-contract=fast"]
    return built_once((*command, source), lambda: _build(command, source))


def _build(compiler: Command, source: str) -> Path:
    folder = Path(tempfile.mkdtemp())
    # A definition that disagrees with the table then fails to compile.
    (header := folder / "declarations.h").write_text(_declarations())
    compiled = str(folder / f"{source}.o")
    run([*compiler, "-include", str(header), "-c", str(Path(__file__).with_name(source)), "-o", compiled])
    run(["ar", "rcs", str(library := folder / "libmodcache_kernels.a"), compiled])
    return library


def _declarations() -> str:
    # Hidden, so that each library calls the copy that was built for it.
    functions = (f'extern "C" __attribute__((visibility("hidden"))) {declaration(one)};' for one in sources())
    return "\n".join(["#include <torch/csrc/inductor/aoti_torch/c/shim.h>", *functions, ""])
