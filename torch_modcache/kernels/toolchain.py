"""Runs the C++ compiler, and builds what many libraries share once."""

import os
import subprocess
import sys
from collections.abc import Callable, Hashable
from pathlib import Path

from torch_modcache.errors import CompileError
from torch_modcache.process.concurrency import Task

Command = list[str]
DATA_POINTERS = Path(__file__).with_name("data_pointers.h").read_text()  # goes before all generated code

_shared: dict[Hashable, Task[Path]] = {}


def cxx_compiler() -> str:
    """The compiler that Inductor will call."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def run(command: Command) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise CompileError(done.stdout or f"{command[0]} ended with status {done.returncode}")


def built_once(key: Hashable, build: Callable[[], Path]) -> Path:
    """The first thread to ask builds it, and the others wait for that. A failure is not remembered."""
    task: Task[Path] = Task()
    if (first := _shared.setdefault(key, task)) is task:
        try:
            task.set_result(build())
        except BaseException as error:
            del _shared[key]
            task.set_exception(error)
    return first.result()
