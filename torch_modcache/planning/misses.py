"""Says what sets a call apart from the closest one that has a cached plan."""

from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

from torch_modcache.cache.plans import Record
from torch_modcache.digests import Parts, changed_parts
from torch_modcache.guards.arguments import Argument
from torch_modcache.guards.snapshot import Snapshot

_MOST_NAMED = 3
_ARGUMENT_FIELDS = {
    "argument structure": "structure",
    "argument values": "values",
    "input dtypes, devices or ranks": "kinds",
}


class Miss(NamedTuple):
    parts: Parts
    layouts: list[Any]
    arguments: dict[str, Argument]
    snapshot_for: Callable[[Record], Snapshot]
    has_same_operators: Callable[[Record, Snapshot], bool]

    def explained(self, cached: Iterable[Record]) -> str:
        records = [record for record in cached if not record.refusal]
        if not records:
            return f"no plan is cached for {self.parts['model class']}"
        records.sort(key=lambda record: len(set(changed_parts(record["parts"], self.parts)) - {"operators"}))
        closest = min(filter(None, map(self._differences, records[:_MOST_NAMED])), key=len, default=None)
        if closest is None:
            return "the cached plan needs tensor constants that only a trace provides, or no longer matches eager"
        more = f" and {len(closest) - _MOST_NAMED} more" if len(closest) > _MOST_NAMED else ""
        return f"changed: {', '.join(closest[:_MOST_NAMED])}{more}"

    def _differences(self, record: Record) -> list[str]:
        parts = changed_parts(record["parts"], self.parts)
        if "plan format" in parts:
            return parts
        found = [part + self._of(record, _ARGUMENT_FIELDS.get(part)) for part in parts if part != "operators"]
        snapshot = self.snapshot_for(record)
        if snapshot.digest != record["state"]:
            found += changed_parts(record.value_digests(), snapshot.value_digests())
        if record["layouts"] != self.layouts and (of_which := self._of(record, "layouts")):
            pairs: Any = zip_longest(record["layouts"], self.layouts, fillvalue=[[]])
            old, new = next(pair for pair in pairs if pair[0] != pair[1])
            found.append(f"input sizes or strides ({old[0]} to {new[0]}){of_which}")
        elif record["layouts"] != self.layouts and "argument values" not in parts:  # an int that is passed as a size
            found.append(f"argument values{self._of(record, 'values')}")
        # Any other change shows in the operators too, so they are named only when nothing else is.
        return found or ([] if not parts and self.has_same_operators(record, snapshot) else ["operators"])

    def _of(self, record: Record, field: str | None) -> str:
        """The arguments that differ in the field, as the end of a phrase."""
        if field is None:
            return ""
        old = {name: getattr(Argument(*argument), field) for name, argument in record["arguments"].items()}
        names = changed_parts(old, {name: getattr(argument, field) for name, argument in self.arguments.items()})
        return f" of {' and '.join(names[:_MOST_NAMED])}" if names else ""
