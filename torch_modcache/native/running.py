"""Runs programs: one by itself, or several in one call."""

import threading
import weakref
from array import array
from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch

from torch_modcache.native.growing_cache import CachesOfACall
from torch_modcache.native.library import Status, Stop, library, take_tensors, tensor_array
from torch_modcache.native.program import Program
from torch_modcache.native.torch_calls import TorchCall

_DONE = int(Status.DONE)


def _address(numbers: "array[Any]") -> int:
    return numbers.buffer_info()[0]


class LoadedProgram:
    def __init__(self, program: Program) -> None:
        native, text = library(), program.text.encode()
        self.program, self.handle = program, native.c.modcache_load_program(text, len(text))
        if not self.handle:
            raise native.error()
        # At exit, a daemon thread may still be running it.
        weakref.finalize(self, native.c.modcache_free_program, self.handle).atexit = False
        heading, *_, returned = program.text.splitlines()
        _, _, _, symbols, _, inputs = heading.split()
        self.symbol_count, self.input_count = int(symbols), int(inputs)
        self.result_count = returned.count("[") // 2  # each has a shape and strides
        self.calls = [TorchCall(node, self.symbol_count) for node in program.operators]
        for number, call in enumerate(self.calls):
            if (binding := call.binding()) and native.c.modcache_bind_operator(self.handle, number, binding.encode()):
                raise native.error()

    def operand_counts(self) -> list[int]:
        """Of each of its `torch` steps."""
        counts = (library().c.modcache_operand_count(self.handle, number) for number in count())
        return list(takewhile(lambda operands: operands >= 0, counts))

    def by_itself(self) -> "ProgramSequence":
        stage = Stage(self, range(self.input_count), range(self.symbol_count))
        results = range(self.input_count, self.input_count + self.result_count)
        return ProgramSequence([stage], self.input_count, self.symbol_count, results)


class Stage(NamedTuple):
    program: LoadedProgram
    reads: Sequence[int]
    symbols: Sequence[int]  # positions among the sequence's sizes


class CacheWiring(NamedTuple):
    """For each tensor of a growing cache, two values of a sequence."""

    inputs: Sequence[int]  # that it stands in for, or -1
    rows: Sequence[int]  # that get appended to it


class Timing(NamedTuple):
    seconds: float
    seconds_in_torch: float


class ProgramSequence:
    """Its values are numbered: the given tensors, then each stage's results."""

    def __init__(self, stages: Sequence[Stage], given_count: int, size_count: int, results: Sequence[int]) -> None:
        native, self._stages, self._counts = library(), stages, (given_count, size_count)
        programs = array("Q", [stage.program.handle for stage in stages])
        wiring = array("q", [*(number for stage in stages for number in (*stage.reads, *stage.symbols)), *results])
        self._handle = native.c.modcache_join(
            _address(programs), len(stages), given_count, size_count, len(results), _address(wiring), len(wiring)
        )
        if not self._handle:
            raise native.error()
        weakref.finalize(self, native.c.modcache_free_sequence, self._handle).atexit = False
        self._native, self._no_results = native, array("Q", [0] * len(results))
        self._seconds = array("d", [0] * 2 * len(stages))
        self._cache_count = 0

    def on_caches(self, results: Sequence[int], caches: Sequence[CacheWiring]) -> "ProgramSequence":
        """The same programs, reading from these caches and leaving rows in them. Their calls count for `timing`."""
        other = ProgramSequence(self._stages, *self._counts, results)
        other._seconds, other._cache_count = self._seconds, len(caches)
        for cache in caches:
            inputs, rows = array("q", cache.inputs), array("q", cache.rows)
            if self._native.c.modcache_add_cache(other._handle, _address(inputs), _address(rows), len(rows)):
                raise self._native.error()
        return other

    def timing(self, stage: int) -> Timing:
        """Of the latest call."""
        return Timing(*self._seconds[2 * stage : 2 * stage + 2])

    def run(
        self,
        given: "array[int]",
        sizes: Sequence[int],
        caches: CachesOfACall | None = None,
        best_tokens: "array[int] | None" = None,
    ) -> list[torch.Tensor]:
        """`given` is from `tensor_array`. The GIL is free while steps run.

        With caches it can fill `best_tokens` from its first result, and then returns nothing.
        """
        if (len(given), len(sizes)) != self._counts or len(caches.handles if caches else ()) != self._cache_count:
            raise ValueError("the program takes another number of tensors or sizes")
        c, stop, results, size_array = self._native.c, Stop(), self._no_results[:], array("q", sizes)
        # Python handles Ctrl-C only in its main thread, and only while that runs Python.
        may_pause = threading.current_thread() is threading.main_thread()
        arrays = _address(size_array), _address(given), _address(results), _address(self._seconds)
        try:
            if caches:
                tokens = best_tokens.buffer_info() if best_tokens else (None, 0)
                status = c.modcache_run_on_caches(
                    self._handle, _address(caches.handles), *tokens, *arrays, may_pause, stop
                )
            else:
                status = c.modcache_run(self._handle, *arrays, may_pause, stop)
            while status != _DONE:
                status = self._resume(status, stop)
        finally:
            if stop.call:
                c.modcache_abandon(stop)
        return [] if best_tokens else take_tensors(results)

    def _resume(self, status: int, stop: Stop) -> int:
        if status == Status.FAILED:
            raise self._native.error()
        results: list[torch.Tensor | None] = []
        if status == Status.NEEDS_OPERATOR:
            operands = take_tensors(stop.operands[: stop.operand_count])
            results = self._stages[stop.stage].program.calls[stop.number](operands, stop.sizes)
        tensors = array("Q", [0 if one is None else tensor_array([one])[0] for one in results])
        return int(self._native.c.modcache_resume(stop, _address(tensors), len(tensors)))


class ProgramFunction:
    """A program as the code of a graph, which gets its sizes in a carrier."""

    def __init__(self, program: Program, has_empty_carrier: bool) -> None:
        self.loaded = LoadedProgram(program)
        self.sequence, self._first_size = self.loaded.by_itself(), int(has_empty_carrier)

    def __call__(self, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not self.loaded.symbol_count:
            return self.sequence.run(tensor_array(arguments), ())
        return self.sequence.run(tensor_array(arguments[1:]), arguments[0].shape[self._first_size :])
