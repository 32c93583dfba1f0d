"""Runs the C++ compiler on what AOTInductor has generated for the CPU, in a fraction of its own time.

Inductor's commands are recorded and run later, so that the next subgraph's code can be generated meanwhile.
"""

import contextlib
import re
import shlex
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from torch_modcache import internals
from torch_modcache.errors import CompileError

Command = list[str]

# A precompiled header takes as long to make as it saves on three libraries.
_LIBRARIES_BEFORE_PRECOMPILING = 3
_SHARED_HEADERS = """\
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

_lock, _kernels_lock = threading.Lock(), threading.Lock()
_libraries_built: Counter[tuple[str, ...]] = Counter()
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
            if word.startswith("-march=") and architecture != "native":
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


def build(commands: list[Command], panel_width: int) -> None:
    sources = [(word, command) for command in commands for word in command if word.endswith(".cpp")]
    if any("aoti_torch_cpu_modcache_" in Path(source).read_text().partition("::run_impl(")[2] for source, _ in sources):
        source, command = sources[-1]
        compiler = [word for word in command if word not in (source, "-c", "-o", str(_output_of(command)))]
        with _kernels_lock:
            commands[-1].insert(1, _own_kernels((*compiler, f"-DPANEL_WIDTH={panel_width}")))
    try:
        _build_lean(commands)
    except CompileError:  # this version of torch generates something else
        for command in commands:
            _run(command)


@cache
def _own_kernels(compiler: tuple[str, ...]) -> str:
    """Not named .o, which are the files that a lean build leaves out."""
    source, output = Path(__file__).with_name("cpu_kernels.cpp"), str(Path(tempfile.mkdtemp(), "kernels.obj"))
    _run([*compiler, "-O2", "-ffp-contract=fast", "-c", str(source), "-o", output])
    return output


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
    compiler = [word for word in command if word not in (kernels, "-c", "-o", str(_output_of(command)))]
    _run([*compiler, *_header_options(compiler), "-c", str(source), "-o", lean_object])
    link = [word for word in commands[-1] if not word.endswith(".o")]
    _run([link[0], lean_object, *link[1:]])


def _header_options(compiler: Command) -> list[str]:
    flags = tuple(compiler)
    with _lock:
        _libraries_built[flags] += 1
        is_due = _libraries_built[flags] == _LIBRARIES_BEFORE_PRECOMPILING + 1
    if is_due:
        (header := Path(tempfile.mkdtemp(), "shared.h")).write_text(_SHARED_HEADERS)
        _run([*compiler, "-x", "c++-header", str(header), "-o", f"{header}.gch"])
        _precompiled[flags] = header
    return ["-include", str(_precompiled[flags])] if flags in _precompiled else []


def _output_of(command: Command) -> Path:
    return Path(command[command.index("-o") + 1])


def _run(command: Command) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise CompileError(done.stdout or f"{command[0]} ended with status {done.returncode}")
