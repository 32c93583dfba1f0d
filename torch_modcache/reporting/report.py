"""What `report` returns."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch_modcache.reporting import html
from torch_modcache.reporting.journal import Event, Move
from torch_modcache.reporting.subgraph import SubgraphReport


@dataclass(frozen=True)
class PrecisionReport:
    """What lowering has cost, against the plain model, on the latest call that was measured."""

    error: float  # the norm of the difference over that of the result, for the worst of the results. NaN: none yet.
    cosine: float
    layers: dict[str, str]  # the precision of each

    @classmethod
    def of_all(cls, parts: Sequence["PrecisionReport"]) -> "PrecisionReport | None":
        if not parts:
            return None
        layers = {name: precision for part in parts for name, precision in part.layers.items()}
        if any(math.isnan(part.error) for part in parts):
            return cls(math.nan, math.nan, layers)
        return cls(max(part.error for part in parts), min(part.cosine for part in parts), layers)

    def summary(self) -> str:
        counts = ", ".join(f"{count} {precision}" for precision, count in Counter(self.layers.values()).most_common())
        cost = "not measured yet" if math.isnan(self.error) else f"{self.error:.2%}, cosine: {self.cosine:.4f}"
        return f"layers: {counts or 'none to lower'}; error: {cost}"


@dataclass(frozen=True, repr=False)
class Report:
    traces: int
    compiles: int
    compiled_calls: int
    eager_calls: int
    subgraphs: list[SubgraphReport]
    events: list[Event]
    moves: list[Move]
    timings: dict[str, float]  # seconds on each back end, of the subgraphs for which back ends were compared
    compiled_share: float | None = None  # of the latest call's arithmetic, from 0 to 1. None: not known yet.
    trace_seconds: float = 0.0
    precision: PrecisionReport | None = None

    @classmethod
    def of_all(cls, parts: Sequence["Report"]) -> "Report":
        """Any after the first are of wrappers in a pipeline. The pipeline's own share already counts their work."""
        backends = dict.fromkeys(backend for part in parts for backend in part.timings)
        return cls(
            traces=sum(part.traces for part in parts),
            compiles=sum(part.compiles for part in parts),
            compiled_calls=sum(part.compiled_calls for part in parts),
            eager_calls=sum(part.eager_calls for part in parts),
            subgraphs=[row for part in parts for row in part.subgraphs],
            events=[event for part in parts for event in part.events],
            moves=[move for part in parts for move in part.moves],
            timings={backend: sum(part.timings.get(backend, 0) for part in parts) for backend in backends},
            compiled_share=parts[0].compiled_share,
            trace_seconds=sum(part.trace_seconds for part in parts),
            precision=PrecisionReport.of_all([part.precision for part in parts if part.precision]),
        )

    @property
    def share_in_torch(self) -> float | None:
        """Of the subgraphs' time in their latest runs, from 0 to 1. None: no native program has run."""
        if all(part.seconds_in_torch is None for part in self.subgraphs):
            return None
        in_torch = (part.seconds if part.origin == "eager" else part.seconds_in_torch for part in self.subgraphs)
        return sum(filter(None, in_torch)) / sum(part.seconds or 0 for part in self.subgraphs)

    @property
    def torch_operators(self) -> list[str]:
        """Those that programs leave to torch's kernels, from the subgraph that spends most time there."""
        parts = sorted(self.subgraphs, key=lambda part: -(part.seconds_in_torch or 0))
        return list(dict.fromkeys(name for part in parts for name in part.torch_operators))

    def share_on(self, device: str) -> float:
        """Of the latest call's arithmetic, from 0 to 1: that which runs compiled on this device."""
        compiled = [part for part in self.subgraphs if part.origin not in ("eager", "pending")]
        there = sum(part.arithmetic for part in compiled if part.device == device)
        return there and (self.compiled_share or 0) * there / sum(part.arithmetic for part in compiled)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "share_in_torch": self.share_in_torch}

    def __repr__(self) -> str:
        return "\n\n".join([self.summary(), *self.tables("simple")])

    def _repr_html_(self) -> str:
        return html.fragment(self.summary(), self.subgraphs, self.moves, self.tables("html"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page that Jupyter shows."""
        Path(path).write_text(html.document(self._repr_html_()), encoding="utf-8", errors="backslashreplace")

    def summary(self) -> str:
        counts = f"traces: {self.traces}, compiles: {self.compiles}"
        calls = f"compiled calls: {self.compiled_calls}, eager calls: {self.eager_calls}"
        share = "unknown" if self.compiled_share is None else f"{self.compiled_share:.0%}"
        lowering = f", {self.precision.summary()}" if self.precision else ""
        in_torch = "" if self.share_in_torch is None else f", time in torch's kernels: {self.share_in_torch:.0%}"
        tracing = f"time tracing: {self.trace_seconds:.2f} s"
        return f"{counts}, {calls}, arithmetic compiled: {share}{in_torch}, {tracing}{lowering}"

    def tables(self, style: str) -> list[str]:
        from tabulate import tabulate

        subgraphs = [
            (
                part.name,
                part.operators,
                _device_of(part),
                part.backend,
                part.key[-8:],
                part.origin,
                "copied" if part.copies_weights else "live",
                _milliseconds(part.seconds),
            )
            for part in self.subgraphs
        ]
        left_to_torch = [
            (part.name, _milliseconds(part.seconds_in_torch), ", ".join(part.torch_operators))
            for part in self.subgraphs
            if part.torch_operators
        ]
        timings = [(name, _milliseconds(seconds)) for name, seconds in self.timings.items()]
        events = [(event.kind, event.count, event.subgraph, event.with_advice()) for event in self.events]
        tables: list[tuple[list[Any], tuple[str, ...]]] = [
            (subgraphs, ("subgraph", "operators", "device", "back end", "key", "origin", "weights", "ms")),
            (left_to_torch, ("subgraph", "ms in torch's kernels", "operators left to them")),
            (timings, ("back end timed", "ms on one thread")),
            (events, ("event", "times", "subgraph", "reason")),
        ]
        return [str(tabulate(rows, headers, style, disable_numparse=True)) for rows, headers in tables if rows]


def _device_of(part: SubgraphReport) -> str:
    remarks = ["emulated"] if part.is_emulated else []
    if part.device != part.preferred_device:
        remarks.append(f"prefers {part.preferred_device}")
    return f"{part.device} ({', '.join(remarks)})" if remarks else part.device


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.2f}"
