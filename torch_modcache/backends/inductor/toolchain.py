"""Runs the C++ compiler."""

import subprocess
from pathlib import Path

from torch_modcache.errors import CompileError

Command = list[str]
DATA_POINTERS = Path(__file__).with_name("data_pointers.h").read_text()  # goes before all generated code


def run(command: Command) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise CompileError(done.stdout or f"{command[0]} ended with status {done.returncode}")
