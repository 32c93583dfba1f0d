"""Builds tests/cpp, and talks to its programs."""

import functools
import json
import subprocess
from pathlib import Path

import filelock
import torch

from torch_modcache.cpp import build_project
from torch_modcache.spans import span_of

TESTS = Path(__file__).parents[1]


@functools.cache
def programs():
    """The folder is kept, so that later runs build only what has changed."""
    folder = TESTS.parent / "build" / f"cpp-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        build_project(TESTS / "cpp", folder, "-DCMAKE_CXX_FLAGS_RELEASE=-O1")
    return folder


@functools.cache
def sanitized_runtime():
    folder = programs()
    with filelock.FileLock(folder / "lock"):
        subprocess.run(["cmake", "--build", folder, "--target", "sanitized_runtime", "--parallel", "2"], check=True)
    return folder / "sanitized_runtime"


class CppError(Exception):
    """Its text starts with the name of the C++ class."""


def _encode(value):
    if isinstance(value, Path):
        return str(value)
    dtype = str(value.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": value.shape, "strides": value.stride(), "numbers": span_of(value).tolist()}


def _decode(value):
    if value.keys() != {"dtype", "shape", "numbers"}:
        return value
    return torch.tensor(value["numbers"], dtype=torch.float64).to(getattr(torch, value["dtype"])).view(value["shape"])


class Driver:
    def __init__(self, launcher=(), env=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*launcher, programs() / "driver"], env=env, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0

    def ask(self, **request):
        print(json.dumps(request, default=_encode), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline(), object_hook=_decode)
        if "error" in reply:
            raise CppError(f"{reply['error']}: {reply['message']}")
        return reply

    def load(self, path, key, **options):
        return self.ask(load=path, key=key, **options)

    def run(self, *tensors, **named):
        return self.ask(run=named or tensors)


def sanitized_verdicts(lines, *keys):
    """What the reader makes of each list of paths, under ASan and UBSan."""
    text = "".join("\t".join(map(str, paths)) + "\n" for paths in lines)
    return subprocess.check_output([programs() / "sanitized_reader", *keys], input=text, text=True).split()


if __name__ == "__main__":
    sanitized_runtime()
