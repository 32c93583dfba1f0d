"""Adds the native library to the package. pyproject.toml has everything else."""

import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# Importing it would import torch.
native = runpy.run_path("torch_modcache/native/build.py")


class BuildLibrary(build_ext):
    """The library is no module of Python's. As an extension, it gets its place in wheels and in editable installs."""

    def get_ext_filename(self, fullname: str) -> str:
        return f"{fullname.replace('.', '/')}.so"

    def build_extension(self, extension: Extension) -> None:
        library = Path(self.get_ext_fullpath(extension.name))
        library.unlink(missing_ok=True)  # that of an earlier build
        if not (reason := native["obstacle"]()):
            try:
                return native["build_library"](library)
            except subprocess.CalledProcessError:
                reason = "the compiler has failed on the native library, which needs GCC 11, clang 14 or newer"
        self.warn(f"torch-modcache will run on its slower back ends, because {reason}")


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("torch_modcache.native.libmodcache_native", sources=[], optional=True)],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
)
