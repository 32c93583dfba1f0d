"""Builds the native runtime. pyproject.toml has everything else."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path("torch_modcache/native/src")
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wall", "-Wextra"]
KERNEL_FLAGS = ["-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Each may use all instructions of those before it, apart from VNNI's. src/variants.cpp chooses among them.
VARIANTS = {
    "avx2": _AVX2,
    "avx2_vnni": [*_AVX2, "-DHAS_VNNI"],
    "avx512": _AVX512,
    "avx512_vnni": [*_AVX512, "-DHAS_VNNI"],
    "avx512_bf16": [*_AVX512, "-DHAS_VNNI", "-DHAS_BF16"],
}


def is_current(made: Path) -> bool:
    listing = made.with_suffix(".d")
    if not (made.exists() and listing.exists()):
        return False
    sources = map(Path, shlex.split(listing.read_text().replace("\\\n", " "))[1:])
    return all(source.exists() and source.stat().st_mtime < made.stat().st_mtime for source in sources)


def build_library(library: Path, folder: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    names = os.environ.get("TORCH_MODCACHE_VARIANTS", "").split() or list(VARIANTS)
    runtime = sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("steps/*.cpp")])
    jobs = {folder / f"{source.parent.name}-{source.stem}.o": [str(source)] for source in runtime}
    # In this order, because of each inline function the linker keeps the first copy, which must run everywhere.
    for name in (name for name in VARIANTS if name in names):
        source = str(SOURCES / "kernels" / "variant.cpp")
        jobs[folder / f"{name}.o"] = [source, f"-DVARIANT={name}", *KERNEL_FLAGS, *VARIANTS[name]]

    def compile_object(made: Path) -> None:
        if not is_current(made):
            subprocess.run([*compiler, *FLAGS, f"-I{SOURCES}", "-MMD", "-c", *jobs[made], "-o", made], check=True)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        list(compilers.map(compile_object, reversed(jobs)))
    subprocess.run([*compiler, "-shared", *jobs, "-ldl", "-o", library], check=True)


if __name__ == "__main__":
    build_library(SOURCES.parent / "libmodcache_native.so", Path("build/native"))
