"""Builds the library for Arm, and has programs run on it under qemu while torch stays on this processor."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
from array import array
from pathlib import Path
from unittest import mock

import filelock
import torch

from torch_modcache.executor.stretches import Stretch
from torch_modcache.native import build, packing, running
from torch_modcache.native.library import NativeError, Status, library, take_tensors
from torch_modcache.spans import span_length, span_of

TESTS = Path(__file__).parents[1]
COMPILER, SYSTEM = "aarch64-linux-gnu-g++", "/usr/aarch64-linux-gnu"
# For each variant, the oldest of qemu's processors that can run it.
PROCESSORS = {"neon": "cortex-a53", "neon_dot": "cortex-a76", "neon_i8mm": "max", "neon_bf16": "max"}
QUICK_VARIANTS = ("neon", "neon_bf16")  # between them, they have all of the code but one instruction
_TORCH = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))

# As in tests/arm/runner.cpp.
_RUN, _DRAW_MASK = range(2)
_TORCH_FUNCTIONS = {4: lambda source: source, 5: torch.mm, 6: torch.bmm, 7: torch.addmm}
_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64]
_DTYPES += [torch.complex32, torch.complex64, torch.complex128, torch.bool, None, None, None, torch.bfloat16]


@functools.cache
def runner_for(variants):
    """The objects are kept, so that later runs build only what has changed."""
    objects = TESTS.parent / "build" / "arm"
    folder, source = objects / "-".join(variants), TESTS / "arm" / "runner.cpp"
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"CXX": COMPILER, "_PYTHON_HOST_PLATFORM": "linux-aarch64", build.VARIANTS_VARIABLE: ",".join(variants)}
    built, runner = folder / build.LIBRARY.name, folder / "runner"
    with filelock.FileLock(objects / "lock"):
        subprocess.run([sys.executable, "-P", build.__file__, built, objects], env=os.environ | settings, check=True)
        if not runner.exists() or runner.stat().st_mtime < source.stat().st_mtime:
            # The library looks for torch's functions, and its OpenMP, under this name.
            as_torch = ["-rdynamic", "-Wl,-soname,libtorch_cpu.so", "-Wl,--no-as-needed", "-fopenmp"]
            flags = ["-std=c++17", "-Wall", "-Werror", f"-I{build.ROOT / build.SOURCES}", "-Wl,-rpath,$ORIGIN"]
            subprocess.run([COMPILER, *flags, *as_torch, source, built, "-o", runner], check=True)
    return runner


class ArmProcessor:
    def __init__(self, variant, variants):
        command = ["qemu-aarch64", "-L", SYSTEM, "-cpu", PROCESSORS[variant], runner_for(variants), variant]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}, **pipes)
        self.best_variant, self.runs = self._read_all("B").tobytes().decode(), 0

    def close(self):
        self._process.communicate(timeout=60)
        assert self._process.returncode == 0

    def run(self, stages, results, tensors, sizes):
        self._write(_RUN, torch.get_num_threads(), len(stages))
        for stage in stages:
            self._write_all("B", stage.program.program.text.encode())
        self._write_all("q", [*(number for stage in stages for number in (*stage.reads, *stage.symbols)), *results])
        self._write_all("q", list(sizes))
        self._write(len(results))
        self._write_tensors(tensors)
        self.runs += 1
        while (status := self._read()) != Status.DONE:
            if status == Status.FAILED:
                raise NativeError(self._read_all("B").tobytes().decode())
            if status == Status.NEEDS_OPERATOR:
                call, own_sizes = stages[self._read()].program.calls[self._read()], self._read_all("q")
                self._write_tensors(call(self._read_tensors(), own_sizes))
            else:
                out, *operands = self._read_tensors()
                self._write_tensors([out.copy_(_TORCH_FUNCTIONS[status](*operands))])
        return self._read_tensors()

    def draw_mask(self, words, used, bound, address, count):
        self._write(_DRAW_MASK)
        self._write_all("Q", list(words))
        self._write(used, bound, count)
        used, words[:] = self._read(), self._read_all("Q")
        ctypes.memmove(address, self._read_all("B").tobytes(), count)
        return used

    def _write(self, *numbers):
        self._process.stdin.write(array("q", numbers))

    def _write_all(self, kind, items):
        self._write(len(items))
        self._process.stdin.write(array(kind, items))

    def _write_tensors(self, tensors):
        self._write(len(tensors))
        for tensor in tensors:
            self._write(-1 if tensor is None else _DTYPES.index(tensor.dtype))
            if tensor is not None:
                self._write_all("q", list(tensor.shape))
                self._write_all("q", list(tensor.stride()))
                # A copy, since NumPy's view of a weight would count as a write.
                self._process.stdin.write(span_of(tensor.detach()).clone().view(torch.uint8).numpy())

    def _read_bytes(self, count):
        self._process.stdin.flush()
        data = self._process.stdout.read(count)
        assert len(data) == count, "the emulated process has ended"
        return data

    def _read(self):
        return array("q", self._read_bytes(8))[0]

    def _read_all(self, kind):
        return array(kind, self._read_bytes(self._read() * array(kind).itemsize))

    def _read_tensors(self):
        tensors = []
        for _ in range(self._read()):
            dtype, shape, strides = _DTYPES[self._read()], list(self._read_all("q")), list(self._read_all("q"))
            tensors.append(tensor := torch.empty_strided(shape, strides, dtype=dtype))
            data = self._read_bytes(span_length(shape, strides) * dtype.itemsize)
            ctypes.memmove(tensor.data_ptr(), data, len(data))
        return tensors


def _tensor_at(address):
    """The reverse of `tensor_array`."""
    handle = ctypes.c_void_p()
    assert not _TORCH.aoti_torch_new_tensor_handle(ctypes.byref(ctypes.c_void_p(address)), ctypes.byref(handle))
    return take_tensors([handle.value])[0]


@contextlib.contextmanager
def running_on(variant, variants):
    """Meanwhile every program runs there, those that pack weights too. Only key/value caches are not the library's."""
    processor, join = ArmProcessor(variant, variants), running.ProgramSequence.__init__

    def joined(sequence, stages, given_count, size_count, results):
        join(sequence, stages, given_count, size_count, results)
        sequence.results = results

    def run(sequence, given, sizes, *_):
        return processor.run(sequence._stages, sequence.results, list(map(_tensor_at, given)), sizes)

    packing._one_step.cache_clear()
    with (
        contextlib.closing(processor),
        mock.patch.multiple(running.ProgramSequence, __init__=joined, run=run),
        mock.patch.object(Stretch, "can_use_caches", False),
        mock.patch.object(library(), "variant", variant),
        mock.patch.object(library().c, "modcache_draw_mask", processor.draw_mask),
    ):
        yield processor


if __name__ == "__main__":
    runner_for(QUICK_VARIANTS)
