"""The one rule for when something that was made of a weight is out of date: a copy, a packed form or an engine.

It is out of date when the weight's bytes have changed. They are read again only if the weight's write flag has dropped,
or if it can have none, as in shared memory.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from torch_modcache import internals
from torch_modcache.executor.write_flags import WriteFlag
from torch_modcache.process.concurrency import new_lock
from torch_modcache.spans import exact_copy, span_length, span_of

_READINGS = "_modcache_readings"  # an attribute of a storage

_lock = new_lock()


def _address_from_its_parts(weight: torch.Tensor) -> int:
    return int(internals.data_address(weight) + weight.storage_offset() * weight.element_size())


# `data_ptr` would drop the flag. Older versions of torch lack the quick way.
_address: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", _address_from_its_parts)


class Stamp(NamedTuple):
    address: int  # what was made of the weight may be a view of it
    version: int | None
    digest: int


class _Reading(NamedTuple):
    stamp: Stamp
    flag_number: int  # it holds while that flag is up. 0: it must be made again.


class _Look(NamedTuple):
    stamp: Stamp
    is_flagged: bool  # whether any later write will show without reading


class _Marks(NamedTuple):
    """What tells cheaply that no flagged weight has been written."""

    flags_set: int
    addresses: list[int]
    versioned: list[int] | None  # positions, unless it is all. Inference tensors have no version.
    versions: list[int]
    flagged: list[int] | None  # likewise
    unflagged: list[int]


class Watch:
    """Notes some weights as they are now, and holds none of them. Make it before anything is made of them."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.stamps, self._marks = _looked_at(weights)
        self._is_broken = False

    def holds_for(self, weights: Sequence[torch.Tensor]) -> bool:
        if self._is_broken:
            return False
        if _are_unwritten(weights, marks := self._marks):
            if not marks.unflagged:
                return True
            looks = {n: _look(weights[n]) for n in marks.unflagged}
            if any(look.stamp != self.stamps[n] for n, look in looks.items()):
                return False
            if not any(look.is_flagged for look in looks.values()):
                return True
        stamps, marks = _looked_at(weights)
        if stamps == self.stamps:
            self._marks = marks
        return stamps == self.stamps

    def copies(self, weights: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """For work that takes long, during which the weights could change and change back."""
        copies = {position: exact_copy(weight) for position, weight in weights.items()}
        self._is_broken |= list(map(_digest, copies.values())) != [stamp.digest for stamp in self.stamps]
        return copies


def _are_unwritten(weights: Sequence[torch.Tensor], marks: _Marks) -> bool:
    """Each test is one pass in C. The count comes last, because a flag that is up may have been set again."""
    return (
        list(map(_address, weights)) == marks.addresses
        and list(map(internals.read_version, _those_at(marks.versioned, weights))) == marks.versions
        and all(map(internals.is_copy_on_write, _those_at(marks.flagged, weights)))
        and WriteFlag.times_set == marks.flags_set
    )


def _those_at(positions: list[int] | None, weights: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return weights if positions is None else [weights[position] for position in positions]


def _looked_at(weights: Sequence[torch.Tensor]) -> tuple[tuple[Stamp, ...], _Marks]:
    with _lock:
        flags_set = WriteFlag.times_set
        storages, addresses = set(map(internals.storage_address, weights)), list(map(_address, weights))
        looks = list(map(_look, weights))
        # Setting the flag for one weight may have hidden a write to an earlier one on the same storage.
        if len(storages) == len(weights):
            flags_set = WriteFlag.times_set
    versions = {n: look.stamp.version for n, look in enumerate(looks) if look.stamp.version is not None}
    flagged = [n for n, look in enumerate(looks) if look.is_flagged]
    marks = _Marks(
        flags_set,
        addresses,
        versioned=list(versions) if len(versions) < len(looks) else None,
        versions=list(versions.values()),
        flagged=flagged if len(flagged) < len(looks) else None,
        unflagged=[n for n, look in enumerate(looks) if not look.is_flagged],
    )
    return tuple(look.stamp for look in looks), marks


def _look(weight: torch.Tensor) -> _Look:
    version = None if weight.is_inference() else internals.version(weight)
    if not weight.numel():
        return _Look(Stamp(0, version, _digest(weight)), False)
    with _lock:
        flag, readings = WriteFlag.of(weight), vars(weight.untyped_storage()).setdefault(_READINGS, {})
        part = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
        earlier: _Reading | None = readings.get(part)
        if not (was_up := flag.is_up(weight)):
            flag.try_to_set(weight)
        elif earlier and (earlier.flag_number, earlier.stamp.version) == (flag.number, version):
            return _Look(earlier.stamp, True)
        number = flag.number
    stamp = Stamp(_address(weight), version, _digest(weight))
    with _lock:
        if earlier and earlier.stamp.digest != stamp.digest:
            number = 0  # a writer in another thread may have its pointer already, so the next look reads once more
        elif earlier and earlier.flag_number and not was_up:
            flag.note_needless_drop()
        readings[part] = _Reading(stamp, number)
    return _Look(stamp, bool(number))


def _digest(weight: torch.Tensor) -> int:
    if not weight.is_cpu:
        weight = span_of(weight).cpu()
    memory = ctypes.c_char * (span_length(weight.shape, weight.stride()) * weight.element_size())
    return xxhash.xxh3_64_intdigest(memory.from_address(_address(weight)))
