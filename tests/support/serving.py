"""Starts `torch-modcache serve` on a socket or a loopback port of its own."""

import contextlib
import subprocess
import sys
from typing import NamedTuple

from helpers import WITH_TORCH


class Running(NamedTuple):
    process: subprocess.Popen
    address: str


@contextlib.contextmanager
def served(path, *options, listen="127.0.0.1:0", launcher=(sys.executable, "-m", "torch_modcache")):
    command = [*launcher, "serve", path, "--listen", listen, *options]
    with WITH_TORCH.popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Running(process, process.stdout.readline().strip().removesuffix(".").partition(" at ")[2])
        finally:
            process.terminate()
    assert process.returncode == 0
