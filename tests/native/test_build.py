"""What a build makes again, with a compiler that only notes its work."""

import shutil
import subprocess
import sys

import pytest

from torch_modcache.native import build, library

COMPILER = """\
#!/bin/sh
[ "$1" = --version ] && exec echo 1
for made; do :; done
for word; do case $word in *.cpp) source=$word;; esac; done
echo "${made##*/}" >> made.txt
grep -q '#error' "$source" && exit 1
echo "$made: $source" $(grep -qx '#include "size.h"' "$source" && echo "${source%/*}/size.h") > "${made%.*}.d"
touch "$made"
"""


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Builds a copy of the sources, and returns the names of the files that the compiler has written."""
    shutil.copytree(build.ROOT / build.SOURCES, tmp_path / build.SOURCES)
    (compiler := tmp_path / "compiler").write_text(COMPILER)
    compiler.chmod(0o755)
    monkeypatch.setattr(build, "ROOT", tmp_path)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("_PYTHON_HOST_PLATFORM", "linux-x86_64")
    monkeypatch.delenv(build.VARIANTS_VARIABLE, raising=False)

    def made():
        (notes := tmp_path / "made.txt").write_text("")
        build.build_library(tmp_path / "library.so", tmp_path / "objects")
        return set(notes.read_text().split())

    return made


def append(name, text):
    with open(build.ROOT / build.SOURCES / name, "a") as source:
        source.write(text)


def test_only_what_has_changed_is_built_again(made, monkeypatch):
    assert made() > {"src-size.o", "steps-views.o", *(f"{name}.o" for name in build.VARIANTS["x86_64"])}
    assert made() == set()
    append("size.h", "\n")
    assert made() == {"src-size.o", build.LIBRARY.name}
    monkeypatch.setitem(build.VARIANTS["x86_64"], "avx2", ["-mavx2"])
    assert made() == {"avx2.o", build.LIBRARY.name}
    monkeypatch.setenv(build.VARIANTS_VARIABLE, "avx2")
    assert made() == {build.LIBRARY.name}


def test_a_failed_build_fails_again(made):
    made()
    append("size.cpp", "#error\n")
    for _ in range(2):
        with pytest.raises(subprocess.CalledProcessError):
            made()


def test_an_unknown_variant_is_refused(made, monkeypatch):
    monkeypatch.setenv(build.VARIANTS_VARIABLE, "avx2,sse")
    with pytest.raises(ValueError, match="unknown 'sse'; choose from avx2"):
        made()


def test_a_library_of_other_sources_is_not_used(made):
    assert library.Library().variants
    append("kernels/tiles.h", "\n")
    with pytest.raises(library.MissingLibrary, match=r"built from other sources.*make library"):
        library.Library()


def test_nothing_is_built_on_another_system(monkeypatch):
    assert build.obstacle() is None
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "only for Linux" in build.obstacle()
