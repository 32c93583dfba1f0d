"""A flag on a storage that drops when anyone asks torch for a pointer to write through.

It is torch's mark for copy-on-write. A lazy clone sets it. With the clone gone at once, the next writer finds the
memory unshared, and takes it back without a copy.
"""

import time
from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn.utils.parametrize import ParametrizationList

from torch_modcache import internals
from torch_modcache.executor.exports import Holders, holders_of, may_be_exported
from torch_modcache.storages import present_as_owner

_ATTRIBUTE = "_modcache_write_flag"
_QUICK_DROPS_ALLOWED, _PAUSE_GROWTH = 2, 16
_QUICK_SECONDS = 0.5
# A thread that asks to write while the clone exists gets a copy, and the weight moves. A clone that is made from Python
# lives until this thread has the GIL again. This one is gone in a microsecond, and no operator starts meanwhile.
_CLONE_AND_DROP = """
graph(%weight : Tensor):
  %clone : Tensor = aten::_lazy_clone(%weight)
  %rank : int = aten::dim(%clone)
  return (%rank)
"""

_left_unflagged: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()


def note_modules(objects: Iterable[Any]) -> None:
    """Torch's kernels for an LSTM and for weight norm ask to write weights that they only read. Two threads that drop
    one flag at the same moment corrupt memory, since torch has no lock for that. So such weights get no flag."""
    for one in objects:
        if issubclass(type(one), torch.nn.Module) and _asks_to_write(one):
            _left_unflagged[id(one)] = one


def _asks_to_write(module: torch.nn.Module) -> bool:
    names = getattr(module, internals.PARAMETERS)
    if isinstance(module, ParametrizationList):
        return "original1" in names  # as weight norm has
    return isinstance(module, torch.nn.LSTM) or any(name.endswith("_g") and f"{name[:-1]}v" in names for name in names)


def _is_left_unflagged(weight: torch.Tensor) -> bool:
    modules = [module for reference in _left_unflagged.valuerefs() if (module := reference()) is not None]
    theirs = (one for module in modules for one in module.parameters(recurse=False) if internals.has_storage(one))
    return weight.is_cpu and internals.storage_address(weight) in map(internals.storage_address, theirs)


class WriteFlag:
    """All who watch a storage share one, since setting it hides the writes before. The caller holds a lock."""

    times_set = 0  # of all flags together

    def __init__(self) -> None:
        self.number = 0  # tells one setting from another
        self._set_at, self._quick_drops, self._pause = 0.0, 0, 0
        self._refused_address: int | None = None
        self._holders_when_exported: Holders | None = None

    @classmethod
    def of(cls, weight: torch.Tensor) -> "WriteFlag":
        flag: WriteFlag = vars(weight.untyped_storage()).get(_ATTRIBUTE) or cls()
        setattr(weight.untyped_storage(), _ATTRIBUTE, flag)
        return flag

    def is_up(self, weight: torch.Tensor) -> bool:
        """Then every write since it got its number would have dropped it."""
        return bool(self.number and internals.is_copy_on_write(weight))

    def try_to_set(self, weight: torch.Tensor) -> None:
        self.number, self._pause = 0, self._pause - 1
        address = internals.data_address(weight)
        if self._pause > 0 or address == self._refused_address or self._is_exported(weight):
            return
        if _is_left_unflagged(weight):
            self._refused_address = address
            return
        WriteFlag.times_set += 1  # first, for threads that look without the lock
        if not (_clone_lazily(weight) or (present_as_owner(weight.untyped_storage()) and _clone_lazily(weight))):
            self._refused_address = address
            return
        self.number, self._set_at = WriteFlag.times_set, time.monotonic()

    def note_needless_drop(self) -> None:
        """Other libraries' kernels may ask to write and only read too. So a flag that keeps dropping stays down for
        ever more calls."""
        self._quick_drops = self._quick_drops + 1 if time.monotonic() - self._set_at < _QUICK_SECONDS else 0
        if (excess := self._quick_drops - _QUICK_DROPS_ALLOWED) > 0:
            self._pause = _PAUSE_GROWTH**excess

    def _is_exported(self, weight: torch.Tensor) -> bool:
        now, then = holders_of(weight), self._holders_when_exported
        if then is None or now.of_storage < then.of_storage or now.of_tensor < then.of_tensor:
            self._holders_when_exported = now if may_be_exported(weight) else None
        return self._holders_when_exported is not None


@cache
def _cloning_graph() -> Any:
    return internals.parse_graph(_CLONE_AND_DROP)


def _clone_lazily(weight: torch.Tensor) -> bool:
    try:
        with internals.no_modes():
            internals.interpret_graph(_cloning_graph(), (weight.detach(),))
    except RuntimeError:  # the storage does not own its memory
        return False
    return True
