"""A subgraph as plain data: operators and their arguments, and no tensor's contents."""

import json
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_modcache.digests import digest_json
from torch_modcache.errors import CaptureError
from torch_modcache.operators.attention import PORTABLE_OPERATORS
from torch_modcache.operators.families import aten_name
from torch_modcache.operators.recurrence import OWN_OPERATORS
from torch_modcache.plan.expressions import Expression, SymbolicArgument, evaluate, from_number, renamed

GRAPH_VERSION = 1
GETITEM = "getitem"
_GPU = re.compile(r"cuda:\d+")
MOST_ELEMENTS = 2**63 - 1  # of any tensor, even one that takes no memory

# A graph that can be called: its arguments in, its outputs out.
Function = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
# Builds weights into code. It takes them by their position among the arguments, the value of each symbol, and perhaps
# what an earlier function's `serialize()` returned. A function need not have that method.
Binder = Callable[[Mapping[int, torch.Tensor], Mapping[str, int], bytes | None], Function]


class TensorSpec(NamedTuple):
    dtype: str
    device: str
    shape: list[Expression]
    strides: list[Expression]

    @classmethod
    def of(cls, tensor: torch.Tensor, rename: Callable[[str], str] = str) -> "TensorSpec":
        shape = [from_number(size, rename) for size in tensor.shape]
        strides = [from_number(stride, rename) for stride in tensor.stride()]
        return cls(_short_name(tensor.dtype), str(tensor.device), shape, strides)

    def renamed(self, names: Mapping[str, str]) -> "TensorSpec":
        shape, strides = ([renamed(number, names) for number in part] for part in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def zeros(self, sizes: Mapping[str, int]) -> torch.Tensor:
        shape, strides = ([evaluate(number, sizes) for number in part] for part in (self.shape, self.strides))
        return torch.empty_strided(shape, strides, dtype=getattr(torch, self.dtype), device=self.device).zero_()

    def laid_out(self, tensor: torch.Tensor, sizes: Mapping[str, int]) -> torch.Tensor:
        return tensor if self.fits(tensor.shape, tensor.stride(), sizes) else self.zeros(sizes).copy_(tensor)

    def has_shape(self, shape: Sequence[int], sizes: Mapping[str, int]) -> bool:
        return list(shape) == [evaluate(size, sizes) for size in self.shape]

    def fits(self, shape: Sequence[int], strides: Sequence[int], sizes: Mapping[str, int]) -> bool:
        """Whether a tensor has this layout. A stride that never moves the address does not count."""
        if not self.has_shape(shape, sizes):
            return False
        return 0 in shape or all(
            size == 1 or stride == evaluate(expected, sizes)
            for size, stride, expected in zip(shape, strides, self.strides, strict=True)
        )


class Node(NamedTuple):
    operator: str
    args: list[Any]
    kwargs: dict[str, Any]

    def operands(self) -> list[int]:
        """The numbers of the values that it reads."""
        return values_in([self.args, list(self.kwargs.values())])


class Lowered(NamedTuple):
    """Marks a weight that the graph rounds to a lower precision and widens again. Code may skip the widening, and
    compute the layer in that precision."""

    precision: str
    numbers: int  # these three are values of the graph, and `operators/quantizing.py` says what the first two hold
    scales: int | None
    widened: int | None  # None for an embedding, which widens only the rows that it has looked up


@dataclass(frozen=True)
class Graph:
    """A pure function of tensors. Values are numbered: the inputs first, then one for each node.

    A graph with symbols takes one more tensor before its inputs, whose shape gives their values (`size_carrier`).
    If the product of those could overflow, the shape starts with an extra 0.
    """

    symbols: list[str]
    inputs: list[TensorSpec]
    nodes: list[Node]
    outputs: list[int]
    output_specs: list[TensorSpec]
    empty_carrier: bool = False
    lowered: Sequence[Lowered] = ()
    deterministic: bool = False  # whether it was traced under torch.use_deterministic_algorithms

    @cached_property
    def digest(self) -> str:
        return digest_json(self.to_json())

    def to_json(self) -> dict[str, Any]:
        return {
            "version": GRAPH_VERSION,
            "symbols": self.symbols,
            "inputs": self.inputs,
            "nodes": self.nodes,
            "outputs": self.outputs,
            "output_specs": self.output_specs,
            **({"empty_carrier": True} if self.empty_carrier else {}),
            **({"lowered": self.lowered} if self.lowered else {}),
            **({"deterministic": True} if self.deterministic else {}),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Graph":
        return cls(
            data["symbols"],
            [TensorSpec(*spec) for spec in data["inputs"]],
            [Node(*node) for node in data["nodes"]],
            data["outputs"],
            [TensorSpec(*spec) for spec in data["output_specs"]],
            bool(data.get("empty_carrier")),
            tuple(Lowered(*one) for one in data.get("lowered", ())),
            bool(data.get("deterministic")),
        )

    def gpus(self) -> set[str]:
        """The CUDA devices that it names by number."""
        return set(_GPU.findall(json.dumps(self.to_json())))

    def digest_for_any_gpu(self) -> str:
        """The same whichever GPU it is for, if that is only one."""
        text = json.dumps(self.to_json())
        return digest_json(_GPU.sub("cuda", text)) if len(self.gpus()) == 1 else self.digest

    def dtypes(self) -> set[str]:
        """Those of its inputs and outputs, and those that its operators are asked for."""
        arguments = (argument for node in self.nodes for argument in (*node.args, *node.kwargs.values()))
        named = {argument["torch"] for argument in arguments if isinstance(argument, dict) and "torch" in argument}
        asked = {name for name in named if isinstance(getattr(torch, name), torch.dtype)}
        return asked | {spec.dtype for spec in (*self.inputs, *self.output_specs)}

    def has_any_of(self, family: frozenset[str]) -> bool:
        """For one of `operators/families.py`."""
        return any(aten_name(node.operator) in family for node in self.nodes)

    def is_consistent(self) -> bool:
        """Whether every value is made before it is used."""
        uses = [*map(Node.operands, self.nodes), self.outputs]
        in_order = all(value in range(known) for known, used in enumerate(uses, len(self.inputs)) for value in used)
        return in_order and len(self.outputs) == len(self.output_specs)

    def with_sizes(self, sizes: Mapping[str, int]) -> "Graph":
        """The same graph with no symbols."""

        def spec(old: TensorSpec) -> TensorSpec:
            shape, strides = ([evaluate(number, sizes) for number in part] for part in (old.shape, old.strides))
            return old._replace(shape=shape, strides=strides)

        def argument(old: Any) -> Any:
            if isinstance(old, list):
                return list(map(argument, old))
            return evaluate(old["size"], sizes) if isinstance(old, dict) and "size" in old else old

        nodes = [
            Node(node.operator, argument(node.args), {name: argument(value) for name, value in node.kwargs.items()})
            for node in self.nodes
        ]
        inputs, output_specs = list(map(spec, self.inputs)), list(map(spec, self.output_specs))
        return Graph([], inputs, nodes, self.outputs, output_specs, False, self.lowered, self.deterministic)

    def argument_specs(self) -> list[TensorSpec]:
        """What compiled code is called with: the size carrier, if any, and the inputs."""
        shape = [0, *self.symbols] if self.empty_carrier else list(self.symbols)
        return [TensorSpec("uint8", "cpu", shape, [0] * len(shape)), *self.inputs] if shape else list(self.inputs)

    def size_carriers(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        """What goes before the inputs, for these values of the symbols: one tensor, or none."""
        return [size_carrier([0, *sizes] if self.empty_carrier else sizes)] if self.symbols else []

    def sizes_in(self, arguments: Sequence[torch.Tensor]) -> dict[str, Any]:
        return dict(zip(self.symbols, arguments[0].shape[self.empty_carrier :], strict=True)) if self.symbols else {}


def size_carrier(sizes: Sequence[int]) -> torch.Tensor:
    """A one-byte tensor of the given shape. Runtimes that accept only tensors can read sizes from it."""
    return torch.empty_strided(sizes, [0] * len(sizes), dtype=torch.uint8, device="cpu")


def operator_name(target: Any) -> str:
    return GETITEM if target is operator.getitem else str(target)


def runnable(name: str) -> str:
    """An eager kernel may return other strides than were traced. In a pure graph a copy serves as well as a view."""
    return "aten.reshape.default" if name in ("aten.view.default", "aten._unsafe_view.default") else name


def find_operator(name: str) -> Any:
    if name == GETITEM:
        return operator.getitem
    if name in PORTABLE_OPERATORS:
        return PORTABLE_OPERATORS[name]
    if name in OWN_OPERATORS:
        return OWN_OPERATORS[name]
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def encode_argument(value: Any, number_of: Callable[[fx.Node], int], rename: Callable[[str], str]) -> Any:
    if isinstance(value, fx.Node):
        return {"value": number_of(value)}
    if isinstance(value, list | tuple):
        return [encode_argument(item, number_of, rename) for item in value]
    if isinstance(value, SymbolicArgument):
        expression = from_number(value.number, rename)
        return {"size": expression} if isinstance(expression, str | list) else expression
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": _short_name(value)}
    raise CaptureError(f"forward passes a {type(value).__name__} to an operator")


def decode_argument(data: Any, values: Sequence[Any], sizes: Mapping[str, Any]) -> Any:
    if isinstance(data, list):
        return [decode_argument(item, values, sizes) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "value":
        return values[content]
    if kind == "size":
        return evaluate(content, sizes)
    return _LITERALS[kind](content)


def values_in(data: Any) -> list[int]:
    """The numbers of the values that an encoded argument mentions."""
    if isinstance(data, list):
        return [number for item in data for number in values_in(item)]
    return [data["value"]] if isinstance(data, dict) and "value" in data else []


def _short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


_LITERALS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "device": torch.device,
    "torch": lambda name: getattr(torch, name),
}
