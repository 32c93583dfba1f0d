"""What `report` returns."""

from dataclasses import asdict, dataclass
from typing import Any

from torch_modcache.runtime.context import Context
from torch_modcache.runtime.journal import Event


@dataclass(frozen=True)
class Subgraph:
    name: str
    device: str
    preferred_device: str
    backend: str
    key: str
    origin: str  # "compiled", "memory", "disk", "pending" or "eager"
    operators: int


@dataclass(frozen=True, repr=False)
class Report:
    traces: int
    compiles: int
    compiled_calls: int
    eager_calls: int
    subgraphs: list[Subgraph]
    events: list[Event]

    @classmethod
    def of(cls, context: Context) -> "Report":
        subgraphs = []
        for module, program in list(context.last_used.items()):
            program.poll()
            for step, slot in zip(program.plan.steps, program.slots, strict=True):
                name = f"{module}.{step.name}".removesuffix(".forward") if module else step.name
                code = (slot.backend, slot.key, slot.origin, len(slot.graph.nodes))
                subgraphs.append(Subgraph(name, slot.device, step.devices[0], *code))
        journal = context.journal
        counts = (journal.traces, journal.compiles, journal.compiled_calls, journal.eager_calls)
        return cls(*counts, subgraphs, journal.events())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return "\n\n".join([self._summary(), *self._tables("simple")])

    def _repr_html_(self) -> str:
        return "\n".join([f"<p>{self._summary()}</p>", *self._tables("html")])  # tabulate escapes the cells

    def _summary(self) -> str:
        counts = f"traces: {self.traces}, compiles: {self.compiles}"
        return f"{counts}, compiled calls: {self.compiled_calls}, eager calls: {self.eager_calls}"

    def _tables(self, style: str) -> list[str]:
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
            )
            for part in self.subgraphs
        ]
        events = [(event.kind, event.count, event.subgraph, event.reason) for event in self.events]
        tables: list[tuple[list[Any], tuple[str, ...]]] = [
            (subgraphs, ("subgraph", "operators", "device", "back end", "key", "origin")),
            (events, ("event", "times", "subgraph", "reason")),
        ]
        return [str(tabulate(rows, headers, style, disable_numparse=True)) for rows, headers in tables if rows]
