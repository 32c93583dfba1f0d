"""Builds the library from src/. It needs only a C++ compiler, so setup.py and the Makefile run this file by itself."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Compilers run in ROOT and are given relative paths, so that objects stay valid in a checkout that has moved.
ROOT = Path(__file__).absolute().parents[2]
SOURCES = Path("torch_modcache/native/src")
LIBRARY = ROOT / SOURCES.parent / "libmodcache_native.so"
OBJECTS = ROOT / "build" / "native"

FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wall", "-Wextra"]
FLAGS += ["-ffp-contract=off"]  # or Arm would round the scores of tokens otherwise than x86 does
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# By architecture, with the best last. The files named processor.h in src/isa/ say which of them can run.
VARIANTS = {
    "x86_64": {
        "avx2": _AVX2,
        "avx2_vnni": [*_AVX2, "-DHAS_VNNI"],
        "avx512": _AVX512,
        "avx512_vnni": [*_AVX512, "-DHAS_VNNI"],
        "avx512_bf16": [*_AVX512, "-DHAS_VNNI", "-DHAS_BF16"],
        "amx": [*_AVX512, "-DHAS_VNNI", "-DHAS_BF16", "-DHAS_TILE_UNIT"],
    },
    "aarch64": {
        "neon": [],
        "neon_dot": ["-DHAS_DOT"],
        "neon_i8mm": ["-DHAS_DOT", "-DHAS_I8MM"],
        "neon_bf16": ["-DHAS_DOT", "-DHAS_I8MM", "-DHAS_BF16"],
    },
}
VARIANTS_VARIABLE = "TORCH_MODCACHE_VARIANTS"
_LINK_FLAGS = ["-shared", "-fPIC", "-ldl", f"-Wl,-soname,{LIBRARY.name}"]

# Otherwise the standard library's templates are exported too, and a program could get a variant's copy of one.
_EXPORTS = "{ global: modcache_*; local: *; };\n"
_DIGEST_FUNCTION = 'extern "C" [[gnu::visibility("default")]] const char* modcache_sources_digest() { return "%s"; }\n'


def read_sources() -> dict[str, bytes]:
    paths = sorted(path for path in (ROOT / SOURCES).rglob("*") if path.suffix in (".cpp", ".h") and path.is_file())
    return {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in paths}


def sources_digest(sources: Mapping[str, bytes]) -> str:
    """The library holds this, so that one which was built from other sources is never used."""
    return _digest(part for name, text in sources.items() for part in (name.encode(), text))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def find_compiler() -> list[str]:
    """$CXX, GCC or clang. Empty if there is none."""
    commands = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["g++"], ["clang++"], ["c++"]]
    return next((command for command in commands if shutil.which(command[0])), [])


def architecture() -> str:
    """That of this Python, or the one that it has been told to cross-compile for."""
    return sysconfig.get_platform().rpartition("-")[2]


def unsupported_system() -> str | None:
    is_supported = sys.platform == "linux" and architecture() in VARIANTS
    return None if is_supported else "the native library is only for Linux on x86-64 and 64-bit Arm"


def obstacle() -> str | None:
    """Why the library cannot be built here."""
    return unsupported_system() or (None if find_compiler() else "there is no C++ compiler for the native library")


def _wanted_variants() -> dict[str, list[str]]:
    known = VARIANTS[architecture()]
    names = os.environ.get(VARIANTS_VARIABLE, "").replace(",", " ").split() or list(known)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"${VARIANTS_VARIABLE} has the unknown {unknown[0]!r}; choose from {', '.join(known)}")
    return {name: flags for name, flags in known.items() if name in names}


def _arguments_by_object(sources: Iterable[str]) -> dict[str, list[str]]:
    """In the order for linking. Of each inline function the linker keeps the first copy, which must run everywhere."""
    kernels = SOURCES / "kernels"
    runtime = [path for path in map(Path, sources) if path.suffix == ".cpp" and kernels not in path.parents]
    arguments = {f"{path.parent.name}-{path.stem}.o": [str(path)] for path in runtime}
    for name, flags in _wanted_variants().items():
        arguments[f"{name}.o"] = [str(kernels / "variant.cpp"), f"-DVARIANT={name}", *KERNEL_FLAGS, *flags]
    return arguments


class _Build:
    """Beside each file that it makes lies a stamp: a digest of all that went into it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.compiler, self.sources = folder, find_compiler(), read_sources()
        self.version = subprocess.run([*self.compiler, "--version"], stdout=subprocess.PIPE, check=True).stdout

    def compile(self, name: str, arguments: list[str]) -> str:
        """Returns the object's stamp."""
        made, command = self.folder / name, [*self.compiler, *FLAGS, f"-I{SOURCES}", "-MMD", "-c", *arguments]

        def stamp() -> str:
            listing = made.with_suffix(".d")
            included = map(os.path.normpath, listing.read_text().split() if listing.exists() else [])
            texts = [self.sources[path] for path in included if path in self.sources]
            return _digest([self.version, shlex.join(command).encode(), *(texts or self.sources.values())])

        if not _has_stamp(made, stamp()):
            _make(made, command)
            made.with_suffix(".stamp").write_text(stamp())
        return stamp()

    def link(self, stamps_by_object: Mapping[str, str]) -> Path:
        made, exports, naming = self.folder / LIBRARY.name, self.folder / "exports.map", self.folder / "digest.cpp"
        function = _DIGEST_FUNCTION % sources_digest(self.sources)
        stamp = _digest(part.encode() for part in (function, _EXPORTS, *_LINK_FLAGS, *stamps_by_object.values()))
        if not _has_stamp(made, stamp):
            exports.write_text(_EXPORTS)
            naming.write_text(function)
            inputs = [str(self.folder / name) for name in (*stamps_by_object, naming.name)]
            _make(made, [*self.compiler, *inputs, *_LINK_FLAGS, f"-Wl,--version-script={exports}"])
            made.with_suffix(".stamp").write_text(stamp)
        return made


def _has_stamp(made: Path, stamp: str) -> bool:
    kept = made.with_suffix(".stamp")
    return made.exists() and kept.exists() and kept.read_text() == stamp


def _make(made: Path, command: list[str]) -> None:
    made.with_suffix(".stamp").unlink(missing_ok=True)
    subprocess.run([*command, "-o", made], cwd=ROOT, check=True)


def build_library(library: Path = LIBRARY, folder: Path = OBJECTS) -> None:
    """It compiles only what has changed since the last build in this folder."""
    folder.mkdir(parents=True, exist_ok=True)
    build = _Build(folder.absolute())
    arguments = _arguments_by_object(build.sources)
    longest_first = list(reversed(arguments))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as compilers:
        made = compilers.map(build.compile, longest_first, map(arguments.get, longest_first))
        stamps = dict(zip(longest_first, made, strict=True))
    linked = build.link({name: stamps[name] for name in arguments})
    library.parent.mkdir(parents=True, exist_ok=True)
    # By way of a new file, since writing into the old one would crash the processes that have loaded it.
    with tempfile.TemporaryDirectory(dir=library.parent) as beside:
        os.replace(shutil.copy(linked, beside), library)


if __name__ == "__main__":
    if reason := obstacle():
        print(f"Nothing is built: {reason}.")
    else:
        build_library(*map(Path, sys.argv[1:]))
