"""Runs the C++ compiler on what AOTInductor has generated for the CPU, in a fraction of its own time.

Inductor's commands are recorded and run later, so that the next subgraph's code can be generated meanwhile.
"""

import contextlib
import re
import shlex
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from torch_modcache import internals
from torch_modcache.backends.inductor.toolchain import DATA_POINTERS, Command, run
from torch_modcache.errors import CompileError, summarize

# A precompiled header takes as long to make as it saves on three libraries.
_LIBRARIES_BEFORE_PRECOMPILING = 3
_SHARED_HEADERS = f"""\
{DATA_POINTERS}
#include <torch/csrc/inductor/cpp_prefix.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
"""
_WRAPPER = re.compile(
    r'\} // extern "C"\n(?P<declarations>.*?)\nnamespace torch::aot_inductor \{'
    r".*?AOTInductorModelBase\((?P<inputs>\d+),\s*(?P<outputs>\d+),\s*0,"  # and no constants
    r".*?\n(?P<body>void AOTInductorModel::run_impl\(.*)",
    re.DOTALL,
)
# The runner warns of each that it does not find, though it calls none of them.
_UNUSED_ENTRY_POINTS = [
    *(f"ContainerGet{name}" for name in ("NumConstants", "CallSpec", "ConstantsBlobSize")),
    *(f"ContainerGetConstant{name}" for name in ("Name", "OriginalFQN", "Dtype")),
    *(f"Container{name}ConstantBuffer" for name in ("Update", "UpdateInactive", "UpdateUserManaged")),
    *(f"Container{name}ConstantBuffer" for name in ("Swap", "FreeInactive")),
    *(f"Container{name}" for name in ("RunConstantFolding", "ExtractConstantsMap", "UpdateConstantBufferFromCpu")),
    *(f"Container{name}" for name in ("DidCallLoadConstants", "CreateWithExternalConstants")),
    "UpdateConstantsFromBlob",
]

# By the compiler's flags.
_library_numbers: dict[tuple[str, ...], Iterator[int]] = {}
_precompiled: dict[tuple[str, ...], Path] = {}


@contextlib.contextmanager
def commands_recorded(folder: Path, architecture: str) -> Iterator[list[Command]]:
    """Holds back the commands that write into the folder, and keeps their sources from being removed."""
    commands: list[Command] = []
    run_now = internals.run_compile_command

    def record(line: str, cwd: str) -> None:
        command = shlex.split(line)
        if "-o" not in command or not _output_of(command).is_relative_to(folder):
            run_now(line, cwd)
            return
        for position, word in enumerate(command):
            if word.startswith(("-march=", "-mcpu=")) and architecture != "native":
                command[position] = f"-march={architecture}"
            elif word.endswith((".S", ".cpp")):
                command[position] = str(kept := folder / f"kept.{Path(word).name}")
                kept.write_bytes(Path(word).read_bytes())
        _output_of(command).touch()
        commands.append(command)

    internals.replace("run_compile_command", record)
    try:
        yield commands
    finally:
        internals.replace("run_compile_command", run_now)


def build(commands: list[Command]) -> list[str]:
    """Returns what the report should say of the build."""
    try:
        _build_lean(commands)
    except CompileError as error:  # this version of torch generates something else
        for command in commands:
            run(command)
        return [f"Inductor's own slower build was used, whose code holds the GIL: {summarize(error)}"]
    return []


def _build_lean(commands: list[Command]) -> None:
    """The kernels and the code that calls them as one file, so that headers are read once, and with no container."""
    sources = {word.split(".")[-2]: (word, one) for one in commands for word in one if word.endswith(".cpp")}
    wrapper = {"wrapper", "kernel"} <= sources.keys() and _WRAPPER.search(Path(sources["wrapper"][0]).read_text())
    if not wrapper:
        raise CompileError("the generated code has an unknown form")
    kernels, command = sources["kernel"]
    parts = [
        _SHARED_HEADERS,
        Path(kernels).read_text(),
        Path(__file__).with_name("lean_host.h").read_text(),
        *(f'extern "C" int AOTInductorModel{name}() {{ return 1; }}' for name in _UNUSED_ENTRY_POINTS),
        f"namespace {{ const std::size_t input_count = {wrapper['inputs']}, output_count = {wrapper['outputs']}; }}",
        wrapper["declarations"],
        *(f'extern "C" {declared}' for declared in re.findall(r"extern (AOTITorchError .*;)", wrapper.string)),
        "namespace torch::aot_inductor {",
        '__attribute__((optimize("O1")))',  # it only makes calls
        re.sub(r".*auto& kernels = .*", "", wrapper["body"]),
    ]
    (source := Path(kernels).with_name("lean.cpp")).write_text("\n".join(parts))
    lean_object = str(source.with_suffix(".o"))
    compiler = _compiler_of(command)
    run([*compiler, *_header_options(compiler), "-c", str(source), "-o", lean_object])
    linker, *options = [word for word in commands[-1] if not word.endswith(".o")]
    run([linker, lean_object, *options])


def _header_options(compiler: Command) -> list[str]:
    flags = tuple(compiler)
    if next(_library_numbers.setdefault(flags, count())) == _LIBRARIES_BEFORE_PRECOMPILING:
        (header := Path(tempfile.mkdtemp(), "shared.h")).write_text(_SHARED_HEADERS)
        run([*compiler, "-x", "c++-header", str(header), "-o", f"{header}.gch"])
        _precompiled[flags] = header
    return ["-include", str(_precompiled[flags])] if flags in _precompiled else []


def _output_of(command: Command) -> Path:
    return Path(command[command.index("-o") + 1])


def _compiler_of(command: Command) -> Command:
    """The command without its source and its output."""
    left_out = ("-c", "-o", str(_output_of(command)))
    return [word for word in command if word not in left_out and not word.endswith(".cpp")]
