"""The torch functions that an eager call uses, with their constants.

Guards follow names, and last only as long as their process. The stream shows what differs in another one.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_modcache.digests import digest
from torch_modcache.guards.structure import PLAIN
from torch_modcache.tensor_bytes import bytes_of

CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
INDEXING = frozenset({"__getitem__", "__setitem__"})
_LEAVE_THEIR_FAST_PATH = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention)


def can_stream(model: torch.nn.Module) -> bool:
    """Some of torch's modules take another path under any function mode, and give other values at padding."""
    return not any(isinstance(module, _LEAVE_THEIR_FAST_PATH) for module in model.modules())


def tensor_digest(tensor: torch.Tensor) -> str:
    contents = digest(bytes_of(tensor))
    return digest(f"{tensor.dtype}{tuple(tensor.shape)}{tensor.stride()}{tensor.device}{contents}")


class Stream(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Any] = []
        self._numbers: list[Any] = []  # apart from the calls, because sizes end up in them
        self._constants: list[torch.Tensor] = []
        self._made: dict[int, tuple[int, weakref.ref[torch.Tensor]]] = {}  # by id, with a number below 1
        self._wires: list[int] = []  # for each tensor among the arguments: that number, or else its id

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # forward calls a function that the user has compiled
            return func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":
            result = func(*args)
            if isinstance(result, torch.Tensor):  # such as `x.T`
                self._add(args)
                self._made[id(result)] = -len(self._wires), weakref.ref(result)
            return result
        self._calls.append(name)
        self._add(args)
        if kwargs:
            self._calls.extend(kwargs)
            self._add(kwargs.values())
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) and name != "tolist" else (result,):
            if isinstance(tensor, torch.Tensor):
                self._made[id(tensor)] = -len(self._wires), weakref.ref(tensor)
        if name in CONSTRUCTORS and result.ndim and not isinstance(args[-1] if args else None, torch.Tensor):
            self._constants.append(result.detach().clone())
        elif name in INDEXING:
            for index in args[1] if type(args[1]) is tuple else args[1:2]:
                if type(index) is list and index and all(type(item) is int for item in index):
                    self._constants.append(torch.tensor(index))
        return result

    def _add(self, values: Any) -> None:
        for value in values:
            kind = type(value)
            if kind is int or kind is float:
                self._numbers.append(value)
            elif kind in PLAIN:
                self._calls.append(value)
            elif kind is tuple or kind is list or kind is torch.Size:
                self._add(value)
            elif kind is slice:
                self._add((value.start, value.stop, value.step))
            elif isinstance(value, torch.Tensor):
                made = self._made.get(id(value))
                self._wires.append(made[0] if made and made[1]() is value else id(value))

    @property
    def length(self) -> int:
        """About the number of operators."""
        return len(self._wires) // 2

    def calls_digest(self) -> str:
        return digest(repr(self._calls))

    def numbers_digest(self) -> str:
        return digest(repr(self._numbers))

    def wiring_digest(self, inputs: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor]) -> str:
        """Covers which tensor goes into which call. A loop over a set changes that from one process to the next."""
        names: dict[int, Any] = {id(tensor): path for path, tensor in weights.items()}
        names |= {id(tensor): position for position, tensor in enumerate(inputs)}
        return digest(repr([names.get(wire) if wire > 0 else wire for wire in self._wires]))

    def constants(self) -> dict[str, torch.Tensor]:
        """The tensors that forward built from Python values. A plan names them by digest and never stores them."""
        return {tensor_digest(tensor): tensor for tensor in self._constants}
