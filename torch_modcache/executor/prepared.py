"""What frozen code needs of its weights, worked out on its first call and again after they have changed."""

import ctypes
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch

from torch_modcache.encryption.memory import holds_secrets, private_buffer
from torch_modcache.executor.exports import note_own_view
from torch_modcache.executor.staleness import Watch
from torch_modcache.plan.graph import Function
from torch_modcache.plan.preparation import Preparation
from torch_modcache.spans import span_of

_ALIGNMENT = 64


class PreparedPart:
    """It lives for as long as a route that uses it. Plans for other calls share it."""

    _shared: ClassVar["WeakValueDictionary[Any, PreparedPart]"] = WeakValueDictionary()

    def __init__(self, preparation: Preparation, weights: list[torch.Tensor]) -> None:
        self.tensors = _out_of_core_dumps(preparation, weights) if holds_secrets() else preparation.prepare(weights)
        given = {weight.untyped_storage() for weight in weights}
        for view in {id(one): one for one in self.tensors if one.untyped_storage() in given}.values():
            if not any(view is weight for weight in weights):
                note_own_view(view)

    @classmethod
    def of(cls, preparation: Preparation, weights: list[torch.Tensor], watch: Watch) -> "PreparedPart":
        """It reads some of the `weights`, which are all those of the `watch`."""
        key = (preparation.graph.digest, *(watch.stamps[position] for position in preparation.reads))
        if (part := cls._shared.get(key)) is None:
            part = cls._shared[key] = cls(preparation, [weights[position] for position in preparation.reads])
        return part


class PreparedWeights:
    def __init__(self, preparation: Preparation, weights: list[torch.Tensor]) -> None:
        self.watch = Watch(weights)
        self.parts = [PreparedPart.of(part.preparation, weights, self.watch) for part in preparation.parts]
        tensors: dict[int, torch.Tensor] = {}
        for part, prepared in zip(preparation.parts, self.parts, strict=True):
            tensors.update(zip(part.positions, prepared.tensors, strict=True))
        self.tensors = [tensors[position] for position in range(len(tensors))]


def _out_of_core_dumps(preparation: Preparation, weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """What is made on the way is wiped, since freed memory is dumped too."""
    made: list[Any] = []

    def call(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        made.append(operator(*args, **kwargs))
        return made[-1]

    tensors = preparation.prepare(weights, call)
    given = {weight.untyped_storage() for weight in weights}
    own = [n for n, one in enumerate(tensors) if one.is_cpu and one.numel() and one.untyped_storage() not in given]
    starts = list(accumulate((-(-span_of(tensors[n]).nbytes // _ALIGNMENT) * _ALIGNMENT for n in own), initial=0))
    buffer, hidden = private_buffer(starts[-1]), list(tensors)
    for n, start in zip(own, starts, strict=False):
        span = span_of(tensors[n])
        copy = torch.frombuffer(buffer[start : start + span.nbytes], dtype=span.dtype).copy_(span)
        hidden[n] = copy.as_strided(tensors[n].shape, tensors[n].stride())
    for storage in {one.untyped_storage() for one in (*made, *tensors) if torch.is_tensor(one) and one.is_cpu} - given:
        ctypes.memset(storage.data_ptr(), 0, storage.nbytes())
    return hidden


class _ThisCall(threading.local):
    watch: Watch | None = None  # that has held at its start


_this_call = _ThisCall()


def current_watch() -> Watch | None:
    return _this_call.watch


class JointWatch:
    """Tests the frozen weights of a whole plan at the start of a call. Between two subgraphs the processor's caches
    are cold, and the same tests take several times as long."""

    def __init__(self, positions: list[int]) -> None:
        """`positions` are among the plan's weights and constants."""
        self.positions = positions
        self.latest: Watch | None = None

    def start_call(self, state: list[torch.Tensor]) -> None:
        weights, watch = [state[position] for position in self.positions], self.latest
        if not (watch and watch.holds_for(weights)):
            watch = self.latest = Watch(weights)
        _this_call.watch = watch

    @staticmethod
    def end_call() -> None:
        _this_call.watch = None


class Held(NamedTuple):
    prepared: PreparedWeights
    covered_by: Watch | None  # a plan's watch that has the same stamps, so that its test serves


class Frozen:
    def __init__(self, function: Function, preparation: Preparation) -> None:
        self.function, self.preparation = function, preparation
        self._held: Held | None = None

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        held, joint = self._held, _this_call.watch
        if not (held and joint and held.covered_by is joint):
            del held
            held = self.current([arguments[position] for position in self.preparation.reads])
        return self.function([*[arguments[position] for position in self.preparation.keeps], *held.prepared.tensors])

    def current(self, weights: list[torch.Tensor]) -> Held:
        joint = _this_call.watch
        prepared = held.prepared if (held := self._held) else None
        if not (prepared and prepared.watch.holds_for(weights)):
            prepared = held = self._held = None  # first, so that memory never holds both
            prepared = PreparedWeights(self.preparation, weights)
        is_covered = joint and set(joint.stamps).issuperset(prepared.watch.stamps)
        held = self._held = Held(prepared, joint if is_covered else None)
        return held
