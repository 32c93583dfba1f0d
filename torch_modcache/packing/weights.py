"""A packed model's weights. The memory of one that panels hold too goes back to the system while no tensor uses it."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import torch

from torch_modcache import internals
from torch_modcache.encryption.memory import address_of, discard, stop_gathering_pages
from torch_modcache.packing.panel_rows import PanelRows
from torch_modcache.passes.operators import is_dense
from torch_modcache.process.concurrency import new_lock
from torch_modcache.storages import declare_sole_user

_FEWEST_BYTES = 2**16
_LONGEST_PAUSE = 1024  # in calls


class _Slot:
    """One weight's part of the decrypted buffer. It comes back to the same address, by which panels are shared.

    Every tensor on it keeps one loan alive. So nothing can read the memory once that loan is gone.
    """

    def __init__(self, memory: memoryview, like: torch.Tensor, on_unused: Callable[[Any], None]) -> None:
        self.rows: PanelRows | None = None
        self._memory, self._on_unused = memory, on_unused
        self._dtype, self._shape, self._strides = like.dtype, like.shape, like.stride()
        self._loan: Callable[[], memoryview | None] = lambda: None
        self._is_discarded = False

    def tensor(self) -> torch.Tensor:
        with internals.no_modes():
            if (loan := self._loan()) is None:
                loan = self._memory[:]
                if self.rows and self._is_discarded:
                    self.rows.fill(self._on(loan))
                self._is_discarded = False  # only now, in case of a fork or an interrupt
                self._loan = weakref.ref(loan, self._on_unused)
            return self._on(loan)

    def discard_if_unused(self) -> None:
        if self.rows and not self._is_discarded and self._loan() is None:
            self._is_discarded = True
            discard(self._memory)

    def _on(self, loan: memoryview) -> torch.Tensor:
        with torch.inference_mode(False):
            span = torch.frombuffer(loan, dtype=self._dtype)
            return declare_sole_user(span.as_strided(self._shape, self._strides).detach())


class PackedWeights:
    def __init__(self, tensors: Mapping[str, torch.Tensor], buffer: memoryview | None = None) -> None:
        """It takes over the `buffer` in which the tensors lie. Without one, it lets go of nothing."""
        self.changing: set[str] = set()  # those that some plan writes
        self._held, self._buffer, self._lock = dict(tensors), buffer, new_lock()
        self._slots: dict[str, _Slot] = {}
        self._news: list[Any] = []  # not empty if `let_go` may have work
        self._pause, self._next_pause = 0, 0
        if buffer is not None:
            self._make_slots(buffer)
        self.storages = weakref.WeakSet(tensor.untyped_storage() for tensor in self._held.values())

    def __getitem__(self, name: str) -> torch.Tensor:
        with self._lock:
            if (tensor := self._held.get(name)) is None:
                tensor = self._slots[name].tensor()
                self.storages.add(tensor.untyped_storage())
            return tensor

    def may_let_go(self, name: str) -> bool:
        return name in self._slots and name not in self.changing

    def is_in_panels(self, name: str) -> bool:
        return name in self._slots and self._slots[name].rows is not None

    def offer(self, name: str, rows: PanelRows) -> None:
        """Notes that the weight can be had from these rows, if that is so."""
        with self._lock, internals.no_modes():
            if self.may_let_go(name) and not self.is_in_panels(name) and rows.equals(self[name]):
                self._slots[name].rows = rows
                self._news.append(name)

    def note_failure(self) -> None:
        """Of a call that should not have needed the weights. Each keeps them longer, or bad inputs would be slow."""
        self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)

    def let_go(self) -> bool:
        """Of each weight that is in panels and that nobody holds. False: nothing has changed since the last time."""
        self._pause -= 1
        if not self._news or self._buffer is None or self._pause >= 0:
            return False
        with self._lock:
            self._held = {name: tensor for name, tensor in self._held.items() if not self.is_in_panels(name)}
            self._news.clear()
            stop_gathering_pages(self._buffer)
            for slot in self._slots.values():
                slot.discard_if_unused()
        return True

    def _make_slots(self, buffer: memoryview) -> None:
        starts = {name: one.data_ptr() - address_of(buffer) for name, one in self._held.items() if one.is_cpu}
        names_at = Counter(starts.values())
        for name, start in starts.items():
            tensor = self._held[name]
            is_alone = names_at[start] == 1 and tensor.nbytes == tensor.untyped_storage().nbytes()
            if tensor.nbytes >= _FEWEST_BYTES and is_alone and is_dense(tensor) and 0 <= start < len(buffer):
                self._slots[name] = _Slot(buffer[start : start + tensor.nbytes], tensor, self._news.append)
                self._held[name] = self._slots[name].tensor()


class State(Sequence[torch.Tensor]):
    """A plan's weights and constants. It holds none, and brings back each one that is asked for."""

    def __init__(self, weights: PackedWeights, names: list[str]) -> None:
        self.weights, self.names = weights, names

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, position: int) -> torch.Tensor: ...

    @overload
    def __getitem__(self, position: slice) -> "State": ...

    def __getitem__(self, position: int | slice) -> "torch.Tensor | State":
        if isinstance(position, slice):
            return State(self.weights, self.names[position])
        return self.weights[self.names[position]]
