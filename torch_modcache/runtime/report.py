"""What `report` returns."""

import contextlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch_modcache.errors import NoDeviceError
from torch_modcache.runtime import page
from torch_modcache.runtime.context import Context
from torch_modcache.runtime.journal import Event, Move
from torch_modcache.runtime.router import Leg


@dataclass(frozen=True)
class Subgraph:
    name: str
    device: str
    preferred_device: str
    backend: str
    key: str
    origin: str  # "compiled", "memory", "disk", "remote", "packed", "pending" or "eager"
    operators: int
    copies_weights: bool  # whether it runs on a copy of its weights
    seconds: float | None  # of its latest run; on an accelerator, of queueing it

    @classmethod
    def of(cls, leg: Leg, module: str) -> "Subgraph":
        route, slot = leg.route, leg.slot
        name = f"{module}.{route.step.name}".removesuffix(".forward") if module else route.step.name
        waiting = slot.origin != "eager" and not leg.compiled
        backend, origin = (
            ("eager", "eager") if route.rejection else (slot.backend, "pending" if waiting else slot.origin)
        )
        is_prepared = bool(slot.loaded and slot.loaded.preparation and slot.loaded.preparation.reads)
        copies = bool(route.weights) and (leg.embedded or is_prepared or (route.away and route.keeps_weights))
        return cls(
            name,
            route.device.name,
            route.step.devices[0],
            backend,
            slot.key,
            origin,
            len(slot.graph.nodes),
            copies,
            route.seconds,
        )


@dataclass(frozen=True, repr=False)
class Report:
    traces: int
    compiles: int
    compiled_calls: int
    eager_calls: int
    subgraphs: list[Subgraph]
    events: list[Event]
    moves: list[Move]
    timings: dict[str, float]  # seconds for a whole call on each back end, where they were compared

    @classmethod
    def of(cls, context: Context) -> "Report":
        subgraphs = []
        timings: dict[str, float] = {}
        for module, (binding, program) in list(context.last_used.items()):
            if live := binding.live:
                with contextlib.suppress(NoDeviceError):  # show where they last ran
                    program.settle(live[1])
            subgraphs += [Subgraph.of(leg, module) for leg in program.itinerary.legs]
            timings = program.router.timings or timings
        journal = context.journal
        counts = (journal.traces, journal.compiles, journal.compiled_calls, journal.eager_calls)
        return cls(*counts, subgraphs, journal.events(), list(journal.moves), timings)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return "\n\n".join([self.summary(), *self.tables("simple")])

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page that Jupyter shows."""
        Path(path).write_text(page.document(self), encoding="utf-8", errors="backslashreplace")

    def summary(self) -> str:
        counts = f"traces: {self.traces}, compiles: {self.compiles}"
        return f"{counts}, compiled calls: {self.compiled_calls}, eager calls: {self.eager_calls}"

    def tables(self, style: str) -> list[str]:
        from tabulate import tabulate

        subgraphs = [
            (
                part.name,
                part.operators,
                part.device
                if part.device == part.preferred_device
                else f"{part.device} (prefers {part.preferred_device})",
                part.backend,
                part.key[-8:],
                part.origin,
                "copied" if part.copies_weights else "live",
                "" if part.seconds is None else f"{part.seconds * 1e3:.2f}",
            )
            for part in self.subgraphs
        ]
        events = [(event.kind, event.count, event.subgraph, event.reason) for event in self.events]
        tables: list[tuple[list[Any], tuple[str, ...]]] = [
            (subgraphs, ("subgraph", "operators", "device", "back end", "key", "origin", "weights", "ms")),
            (
                [(name, f"{seconds * 1e3:.2f}") for name, seconds in self.timings.items()],
                ("back end timed", "ms for a call"),
            ),
            (events, ("event", "times", "subgraph", "reason")),
        ]
        return [str(tabulate(rows, headers, style, disable_numparse=True)) for rows, headers in tables if rows]
