"""Cached plans, each with the fingerprint of the call that it was made for."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torch_modcache.cache import memory
from torch_modcache.cache.disk import DiskStore, Entry
from torch_modcache.cache.source_files import NO_SAY_IN_PLANS, source_digest
from torch_modcache.checking.choice import Choice
from torch_modcache.digests import Parts, digest, digest_json
from torch_modcache.plan.plan import Plan

PLAN_FORMAT = source_digest(NO_SAY_IN_PLANS)
_MOST_COMPARED = 128  # each layer of a model that is not one graph can have records of its own


class Refusal(NamedTuple):
    """Why a call has no plan."""

    kind: str  # the name of the error's class
    reason: str
    location: tuple[str, int] | None


@dataclass(frozen=True)
class Record:
    """The header is all that a lookup needs. The plan and the digest of each value are parsed on demand."""

    name: str
    entry: Entry

    @classmethod
    def of(
        cls, parts: Parts, plan: Plan, value_digests: dict[str, str], choice: Choice | None = None, **facts: Any
    ) -> "Record":
        header = {"parts": parts, "plan": plan.digest, "label": parts["model class"], **facts}
        payload = "\n".join(map(json.dumps, [plan.to_json(), value_digests, choice and choice.to_json()])).encode()
        return cls(_key_prefix(parts) + digest_json(header)[:16], Entry(header, payload))

    @classmethod
    def of_refusal(cls, parts: Parts, refusal: Refusal, **facts: Any) -> "Record":
        header = {"parts": parts, "refusal": refusal, "label": parts["model class"], **facts}
        return cls(_key_prefix(parts) + digest_json(header)[:16], Entry(header, b""))

    @property
    def refusal(self) -> Refusal | None:
        """A record that has one has no plan."""
        return Refusal(*self["refusal"]) if "refusal" in self.entry.header else None

    def __getitem__(self, fact: str) -> Any:
        return self.entry.header[fact]

    @property
    def is_verified(self) -> bool:
        """Whether the plan has been compared with its model."""
        return "verified" in self.entry.header

    def verified(self) -> "Record":
        return Record(self.name, self.entry._replace(header={**self.entry.header, "verified": True}))

    @cached_property
    def plan(self) -> Plan:
        return Plan.from_json(json.loads(self.entry.payload.partition(b"\n")[0]))

    def value_digests(self) -> dict[str, str]:
        return dict(json.loads(self.entry.payload.split(b"\n")[1]))

    @property
    def has_choice(self) -> bool:
        return not self.entry.payload.endswith(b"\nnull")

    def choice(self) -> Choice | None:
        """Of precisions, if the plan has been lowered."""
        return Choice.from_json(json.loads(self.entry.payload.rpartition(b"\n")[2])) if self.has_choice else None

    def with_choice(self, choice: Choice) -> "Record":
        facts = {name: fact for name, fact in self.entry.header.items() if name not in ("parts", "plan", "verified")}
        return Record.of(self["parts"], choice.plan, self.value_digests(), choice, **facts).verified()


def plan_parts(model_class: str, **others: str) -> dict[str, str]:
    return {
        "model class": model_class,
        "plan format": PLAN_FORMAT,
        "torch version": str(torch.__version__),
        "Python version": str(sys.implementation.cache_tag),
        **others,
    }


class PlanCache:
    def __init__(self, store: DiskStore | None) -> None:
        self._store = store

    def matching(self, parts: Parts) -> Iterator[Record]:
        prefix, seen = _key_prefix(parts), set()
        for record in self._records(prefix):
            seen.add(record.name)
            yield record
        # Reached only if none of those has served.
        for name, entry in self._store.shared_entries(prefix, seen, _MOST_COMPARED) if self._store else ():
            yield Record(name, entry)

    def of_same_class(self, parts: Parts) -> Iterator[Record]:
        return self._records(_class_prefix(parts))

    def keep(self, record: Record) -> None:
        """Stores a new record, or marks a known one as used."""
        memory.plans.put(record.name, record.entry)
        if not self._store:
            return
        stored = self._store.get(record.name)
        if not stored:
            self._store.put(record.name, record.entry)
        elif record.is_verified and not Record(record.name, stored).is_verified:
            self._store.amend(record.name, record.entry)

    def remove(self, record: Record) -> None:
        memory.plans.remove(record.name)
        if self._store:
            self._store.remove(record.name)

    def _records(self, prefix: str) -> Iterator[Record]:
        known = memory.plans.starting_with(prefix)
        names = dict.fromkeys([*known, *(self._store.names(prefix) if self._store else ())])
        for name in list(names)[:_MOST_COMPARED]:
            if entry := known.get(name) or (self._store and self._store.get(name, touch=False)):
                yield Record(name, entry)


def _class_prefix(parts: Parts) -> str:
    return f"plan-{digest(parts['model class'])[:8]}-"


def _key_prefix(parts: Parts) -> str:
    return f"{_class_prefix(parts)}{digest_json(parts)}-"
