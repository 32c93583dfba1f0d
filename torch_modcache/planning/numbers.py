"""Decides which ints among a call's arguments are treated as sizes, so that one plan can serve all their values."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch_modcache.cache.plans import Record
from torch_modcache.capture.dynamic import foreseen
from torch_modcache.errors import CaptureError
from torch_modcache.guards.call import Call
from torch_modcache.guards.structure import Outline, builder, leaf_key
from torch_modcache.plan.plan import Layouts
from torch_modcache.planning.bindings import Bindings

_MOST_CALLS_REMEMBERED = 64
_LARGEST = 2**31  # a larger int is an identifier or a seed, and several of them would overflow a size carrier


class VaryingNumbers:
    """Each is known by its position among the leaves of the arguments that have a certain outline."""

    def __init__(self) -> None:
        self.any_known = False
        self._counted: dict[Outline, set[int]] = {}  # those that forward counts up, as in a key/value cache
        self._passed: dict[Outline, set[int]] = {}  # those that the caller varies, such as a timestep
        self._latest: dict[Any, list[Any]] = {}  # the leaves of the last miss, by all of its signature but its ints

    def mark(self, call: Call, known: Mapping[Any, Bindings]) -> None:
        """A value that has a plan of its own keeps it, for the sizes that it covers. `known` is by signature."""
        outline = call.parts.outline
        if counted := self._counted.get(outline):
            call.treat_as_sizes(sorted(counted))
        if self._passed and outline in self._passed:
            bindings = known.get(call.signature)
            if not (bindings and bindings.has_answer_for(call.layouts)):
                call.treat_as_sizes(self._all_of(call))

    def look_ahead(self, call: Call) -> list[Layouts]:
        """Forward has changed what it was given. If that is a cache which grows, one plan should serve every length."""
        try:
            after = Call(call.args, call.kwargs, call.training, call.modes.generating)
        except CaptureError:
            return []
        if after.parts.outline != call.parts.outline:
            return []
        if counted := _differing_ints(call.parts.leaves, after.parts.leaves):
            self._add(self._counted, call, counted)
            call.treat_as_sizes(sorted({*counted, *call.counters}))
        after.treat_as_sizes(call.counters)
        return foreseen(call.layouts, after.layouts) if after.kinds == call.kinds else []

    def fixed(self, call: Call) -> Call:
        """The call, with only the ints that forward counts as sizes."""
        counted = sorted(self._counted.get(call.parts.outline, ()))
        return _with_sizes(call, counted) if call.counters else call

    def widened(self, call: Call, cached: Iterable[Record], all_arguments: bool) -> Call:
        """The call, with every int as a size that has varied here or in the `cached` plans."""
        leaves, ints = call.parts.leaves, _ints(call.parts.leaves)
        if not ints:
            return call
        rest = tuple(leaf_key(leaf) for position, leaf in enumerate(leaves) if position not in ints)
        key = (call.parts.outline, rest, call.modes, call.training)
        varied = _differing_ints(self._latest.get(key, leaves), leaves)
        if len(self._latest) >= _MOST_CALLS_REMEMBERED:
            self._latest.clear()
        self._latest[key] = leaves
        structure = call.key_parts()["argument structure"]
        for record in cached:
            if record["parts"].get("argument structure") == structure:
                varied.update(record.entry.header.get("counters", ()))
        if all_arguments:
            args, kwargs = builder(call.parts.outline)(call.tensors, range(len(leaves)), [])
            varied.update(position for position in (*args, *kwargs.values()) if type(position) is int)
        if varied := (varied & ints) - self._counted.get(call.parts.outline, set()):
            self._add(self._passed, call, varied)
        return _with_sizes(call, self._all_of(call))

    def _all_of(self, call: Call) -> list[int]:
        outline, leaves = call.parts.outline, call.parts.leaves
        passed = {n for n in self._passed.get(outline, ()) if type(leaves[n]) is int and leaves[n] < _LARGEST}
        return sorted(passed | self._counted.get(outline, set()))

    def _add(self, table: dict[Outline, set[int]], call: Call, positions: set[int]) -> None:
        table[call.parts.outline] = positions | table.get(call.parts.outline, set())
        self.any_known = True


def with_other_numbers(widened: Call, fixed: Call, layouts: Layouts) -> Layouts:
    """Layouts of the `fixed` call as ones of the `widened` call, with a made-up value for each int that it adds."""
    count = len(widened.parts.tensors)
    known = dict(zip(fixed.counters, layouts[count:], strict=True))
    return [*layouts[:count], *(known.get(position, ([-1 - position], [0])) for position in widened.counters)]


def _with_sizes(call: Call, positions: list[int]) -> Call:
    """Keeps the layouts of the call's own tensors from before forward ran."""
    other, count = copy.copy(call), len(call.parts.tensors)
    other.treat_as_sizes(positions)
    other.layouts = (*call.layouts[:count], *other.layouts[count:])
    return call if list(other.counters) == list(call.counters) else other


def _ints(leaves: list[Any]) -> set[int]:
    return {position for position, leaf in enumerate(leaves) if type(leaf) is int}


def _differing_ints(old: list[Any], new: list[Any]) -> set[int]:
    return {position for position in _ints(old) & _ints(new) if old[position] != new[position]}
