"""A model with its weights built in, as a session in the device's process."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from torch_modcache.backends.onnx.feeds import array_of, array_of_literal, value_of
from torch_modcache.devices.device import Declined, DeviceFault
from torch_modcache.devices.onnx.device import SECONDS_TO_BUILD, OnnxDevice
from torch_modcache.devices.onnx.process import Held, ProcessEnded
from torch_modcache.plan.expressions import evaluate, symbols_in
from torch_modcache.plan.graph import Graph
from torch_modcache.to_onnx.model import OPSET, RANGES, Feed, Literal, Model

# A call counts as hung after so many times its slowest run at the same sizes. The first may have to compile shaders.
_PATIENCE, LEAST_SECONDS, _SECONDS_AT_NEW_SIZES = 20, 5.0, 60.0
_MOST_SIZES_TIMED = 64


class Engine:
    def __init__(
        self,
        model: Model,
        graph: Graph,
        device: OnnxDevice,
        weights: Mapping[int, torch.Tensor],
        sizes: Mapping[str, int],
        saved: bytes | None,
    ) -> None:
        self._model, self._graph, self._device, self._dialect = model, graph, device, device.stack.dialect
        self._first, self._has_fixed_sizes = len(graph.argument_specs()) - len(graph.inputs), device.stack.compiles
        known = {position - self._first: weight for position, weight in weights.items()}
        self._feeds = [feed for feed in model.feeds if not self._is_constant(feed, known)]
        self._literals = [] if self._has_fixed_sizes else list(filter(_follows_the_sizes, model.literals))
        self._outputs = [*dict.fromkeys(filter(None, model.outputs)), *[RANGES] * bool(model.ranges)]
        self._slowest: dict[tuple[int, ...], float] = {}
        self.takes_held = self._read_only_on_the_device()
        with self._as_device_faults():
            self._process = device.process()
            self._session = self._process.new_held()
            if self._outputs:
                self._load(known, sizes, saved)

    def is_lost(self) -> bool:
        return bool(self._process.end)

    def serialize(self) -> bytes | None:
        """Only what has taken a compiler is worth keeping."""
        if not (self._device.stack.compiles and self._outputs):
            return None
        return self._process.ask("serialize", SECONDS_TO_BUILD, number=self._session.number).arrays[0].tobytes()

    def __call__(self, arguments: Sequence[Any], kept: Collection[int] = ()) -> list[Any]:
        """The results at the positions `kept` may stay on the device. So may the arguments in `takes_held`."""
        graph, model = self._graph, self._model
        sizes, known = graph.sizes_in(arguments), dict(enumerate(arguments[self._first :]))
        leaving = {name for position, name in enumerate(model.outputs) if position not in kept} | {RANGES}
        staying = {name: self._process.new_held() for name in self._outputs if name not in leaving}
        made = self._run(known, sizes, [name for name in self._outputs if name in leaving], staying)
        for size, allowed in zip(made.get(RANGES, ()), model.ranges, strict=True):
            if not allowed.least <= size <= allowed.most:
                raise Declined("a value has left the range in which the device computes as torch does")
        results: list[Any] = []
        for name, number, spec in zip(model.outputs, graph.outputs, graph.output_specs, strict=True):
            if name in made:
                shape = [evaluate(size, sizes) for size in spec.shape]
                # A copy, since NumPy's memory could not be resized.
                results.append(torch.from_numpy(made[name]).view(shape).to(getattr(torch, spec.dtype), copy=True))
            else:
                results.append(staying[name] if name else value_of(number, graph, known, sizes))
        return results

    def _run(
        self, known: dict[int, Any], sizes: Mapping[str, int], wanted: list[str], staying: dict[str, Held]
    ) -> dict[str, numpy.ndarray]:
        if not self._outputs:
            return {}
        values = {feed.name: value_of(feed.value, self._graph, known, sizes) for feed in self._feeds}
        held = {name: value.number for name, value in values.items() if isinstance(value, Held)}
        sent = {
            feed.name: array_of(feed, values[feed.name], self._dialect) for feed in self._feeds if feed.name not in held
        }
        sent |= {literal.name: array_of_literal(literal, sizes, self._dialect) for literal in self._literals}
        kept, process = {name: one.number for name, one in staying.items()}, self._process
        names = {"sent": list(sent), "held": held, "wanted": wanted, "kept": kept}
        with self._as_device_faults(), self._time_limit(tuple(sizes.values())) as seconds:
            seconds += process.seconds_for_queued_work
            reply = process.ask("run", seconds, list(sent.values()), number=self._session.number, **names)
            process.seconds_for_queued_work = 0 if wanted else seconds
        return dict(zip(wanted, reply.arrays, strict=True))

    @contextmanager
    def _time_limit(self, sizes: tuple[int, ...]) -> Iterator[float]:
        slowest, start = self._slowest.get(sizes), time.monotonic()
        at_first = SECONDS_TO_BUILD if self._device.is_emulated else _SECONDS_AT_NEW_SIZES
        yield at_first if slowest is None else max(LEAST_SECONDS, _PATIENCE * slowest)
        if len(self._slowest) >= _MOST_SIZES_TIMED and slowest is None:
            self._slowest = {}
        self._slowest[sizes] = max(time.monotonic() - start, slowest or 0)

    @contextmanager
    def _as_device_faults(self) -> Iterator[None]:
        try:
            yield
        except ProcessEnded as ended:
            raise DeviceFault(self._device, str(ended)) from None

    def _is_constant(self, feed: Feed, weights: Collection[int]) -> bool:
        return all(source in weights for source in feed.sources) and (self._has_fixed_sizes or not feed.is_sized)

    def _read_only_on_the_device(self) -> set[int]:
        """Positions among the arguments."""
        graph, model = self._graph, self._model
        on_host = [feed.value for feed in model.feeds if feed.value >= len(graph.inputs)]
        if on_host or None in model.outputs:
            return set()
        return set(range(self._first, self._first + len(graph.inputs)))

    def _load(self, weights: dict[int, Any], sizes: Mapping[str, int], saved: bytes | None) -> None:
        description = None
        if saved:
            arrays = [numpy.frombuffer(saved, numpy.uint8)]
        elif self._device.stack.compiles:
            try:
                arrays = [self._device.compiled(*self._described(weights, sizes))]
            except ProcessEnded as ended:  # which is no fault of the device
                raise RuntimeError(f"the NPU's compiler has failed: {ended}") from None
        else:
            description, arrays = self._described(weights, sizes)
        self._process.ask("load", SECONDS_TO_BUILD, arrays, number=self._session.number, model=description)

    def _described(self, weights: dict[int, Any], sizes: Mapping[str, int]) -> tuple[Any, list[numpy.ndarray]]:
        """As the device's process takes it, with the arrays of its constants."""
        model, dialect = self._model, self._dialect
        constants = {
            feed.name: array_of(feed, value_of(feed.value, self._graph, weights, sizes), dialect, is_weight=True)
            for feed in model.feeds
            if feed not in self._feeds
        }
        constants |= {
            one.name: array_of_literal(one, sizes, dialect) for one in model.literals if one not in self._literals
        }

        def length(size: Any) -> int | None:
            return evaluate(size, sizes) if self._has_fixed_sizes or not symbols_in(size) else None

        shapes: dict[str, Any] = {name: list(map(length, shape)) for name, shape in model.shapes.items()}
        shapes[RANGES] = [len(model.ranges)]
        shapes |= {one.name: [None, None] if one.kind == "causal" else [len(one.numbers)] for one in self._literals}
        description = {
            "nodes": model.nodes,
            "inputs": [*(feed.name for feed in self._feeds), *(literal.name for literal in self._literals)],
            "outputs": self._outputs,
            "shapes": shapes,
            "constants": list(constants),
            "integers": [literal.name for literal in self._literals if literal.kind == "integers"],
            "opset": OPSET,
        }
        return description, list(constants.values())


def _follows_the_sizes(literal: Literal) -> bool:
    return any(map(symbols_in, literal.numbers))
