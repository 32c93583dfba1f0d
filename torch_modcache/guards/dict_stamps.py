"""Marks that differ once a dict has changed.

Torch's version number for dicts is the fastest, but some versions of Python do not tell it of every change. So it is
tested first.
"""

from collections.abc import Callable
from functools import cache
from operator import is_
from types import SimpleNamespace
from typing import Any

from torch_modcache import internals

Stamps = Callable[[list[dict[Any, Any]]], list[Any]]


def versions(dicts: list[dict[Any, Any]]) -> list[Any]:
    return list(map(internals.dict_version, dicts))


def versions_and_lengths(dicts: list[dict[Any, Any]]) -> list[Any]:
    return list(zip(map(internals.dict_version, dicts), map(len, dicts), strict=True))


def contents(dicts: list[dict[Any, Any]]) -> list[Any]:
    return list(map(_Contents, dicts))


class _Contents:
    __slots__ = ("_parts",)

    def __init__(self, live: dict[Any, Any]) -> None:
        self._parts = (*dict.keys(live), *dict.values(live))

    def __eq__(self, other: Any) -> bool:
        return len(self._parts) == len(other._parts) and all(map(is_, self._parts, other._parts))


@cache
def fastest_reliable() -> Stamps:
    return next(filter(sees_every_change, (versions, versions_and_lengths)), contents)


def sees_every_change(stamps: Stamps) -> bool:
    class Owner:
        def __init__(self) -> None:
            self.value = 0

    def assign(owner: Any) -> None:
        owner.value = object()

    def fill(owner: Any) -> None:
        vars(owner).clear()
        vars(owner).update({"value": 1})

    changes: list[Callable[[Any], Any]] = [
        lambda owner: vars(owner).update({"value": 2}),
        lambda owner: object.__setattr__(owner, "value", 3),
        lambda owner: setattr(owner, "other", 4),
        lambda owner: delattr(owner, "other"),
        *[assign] * 20,  # often enough for the interpreter to specialize the instruction
        fill,
    ]
    for owner in (Owner(), SimpleNamespace()):
        for change in changes:
            before = stamps([vars(owner)])
            change(owner)
            if stamps([vars(owner)]) == before:
                return False
    return True
